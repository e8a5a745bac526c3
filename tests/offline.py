"""A test with a Chromium runs in a network namespace that has only loopback, since no switch
keeps Chromium from asking the system for a route to an outside address."""

import os
import subprocess
import sys

import pytest

from tests import loopback

INSIDE = "CARL_TEST_OFFLINE"
FIXTURES = {"sites", "browser"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for at, item in enumerate(items):
        if INSIDE not in os.environ and FIXTURES & {*getattr(item, "fixturenames", ())}:
            items[at] = _stand_in(item)


def _stand_in(item):
    @pytest.mark.slow
    def run():
        if not loopback.is_possible():
            pytest.skip("needs a network namespace")
        words = ["-m", "pytest", "-m", "", "-qrs", "-p", "no:cacheprovider", item.nodeid]
        done = subprocess.run(
            [*loopback.ENTER, sys.executable, *words],
            cwd=item.config.rootpath,
            env=os.environ | {INSIDE: "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        if "1 passed" not in done.stdout:
            pytest.skip(done.stdout)

    return pytest.Function.from_parent(item.parent, name=item.name, callobj=run)
