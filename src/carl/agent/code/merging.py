"""Two sets of changes to one file, line by line."""

from difflib import SequenceMatcher
from typing import NamedTuple


class Hunk(NamedTuple):
    start: int
    end: int
    lines: tuple[bytes, ...]
    """What takes the place of the base's lines from `start` up to `end`."""


def merged(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """None if the changes overlap or touch, or it isn't made of lines."""
    if any(b"\0" in each for each in (base, ours, theirs)):
        return None
    lines = base.splitlines(keepends=True)
    result: list[bytes] = []
    done = None
    for hunk in sorted({*_hunks(lines, ours), *_hunks(lines, theirs)}):
        if done is not None and hunk.start <= done:
            return None
        result += [*lines[done : hunk.start], *hunk.lines]
        done = hunk.end
    return b"".join([*result, *lines[done:]])


def _hunks(base: list[bytes], changed: bytes) -> list[Hunk]:
    lines = changed.splitlines(keepends=True)
    steps = SequenceMatcher(None, base, lines).get_opcodes()
    return [Hunk(a, b, (*lines[c:d],)) for kind, a, b, c, d in steps if kind != "equal"]
