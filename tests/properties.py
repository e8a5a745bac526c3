"""What the property tests share. PROPERTY_TIMES=50 tries 50 times as many examples."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from carl_core.errors import CarlError


def examples(count, **more):
    """They are seeded, as conftest.py's profile says, so each run tries the same."""
    count *= int(os.environ.get("PROPERTY_TIMES", "1"))
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), **more)


@contextmanager
def afresh():
    """A working folder and user state for one example, since a fixture lasts for all of them."""
    with tempfile.TemporaryDirectory() as top, pytest.MonkeyPatch.context() as patch:
        (work := Path(top).resolve() / "work").mkdir()
        patch.chdir(work)
        patch.setenv("CARL_HOME", str(work.parent / "state"))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield patch


def refusal(work, *given, **more):
    """The error's code, or None if the work was done."""
    try:
        work(*given, **more)
    except CarlError as error:
        assert error.code != "carl.internal" and error.hint, error
        return error.code
    return None
