"""One command or program, with the processes that it starts, is one session for the wallet's cap.

`import carl` loads this, so it imports nothing slow.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "CARL_SESSION"
_OF_THIS_PROGRAM = os.urandom(8).hex()


def current() -> list[str]:
    """Those that this process is within."""
    return os.environ.get(VARIABLE, "").split() or [_OF_THIS_PROGRAM]


def export() -> None:
    """In the environment, so that it reaches a child that the user's own code starts."""
    os.environ[VARIABLE] = " ".join(current())


@contextmanager
def begun() -> Iterator[None]:
    """A command has a session of its own, unless it is within one."""
    if os.environ.get(VARIABLE, "").strip():
        yield
        return
    os.environ[VARIABLE] = os.urandom(8).hex()
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
