"""One command, with the processes that it starts, is one session for the wallet's cap."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from carl_core.steps import new_id

VARIABLE = "CARL_SESSION"


def current() -> list[str]:
    """Those that this process is within. A program that uses `carl.call` is one."""
    return os.environ.get(VARIABLE, "").split() or [_of_this_program()]


@cache
def _of_this_program() -> str:
    return new_id()


@contextmanager
def begun() -> Iterator[None]:
    """In the environment, so that it reaches a child that the user's own code starts."""
    if os.environ.get(VARIABLE, "").strip():
        yield
        return
    os.environ[VARIABLE] = new_id()
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
