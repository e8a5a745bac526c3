"""Globs as people write them: `*.py` at any depth, `data/**/*.csv`, `*.{json,yaml}`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path

from carl.agent.files.confinement import inside, outside
from carl.runtime.operation import Context
from carl_core.errors import InputError

MOST_ALTERNATIVES = 64
LONGEST_GLOB = 500
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_WILD = re.compile(r"[*?\[{]")


@dataclass(frozen=True)
class Glob:
    alternatives: Sequence[Sequence[str]] = (("**",),)

    def matches(self, parts: Sequence[str]) -> bool:
        return any(_matches(each, parts) for each in self.alternatives)


def scope(context: Context, path: str, glob: str | None) -> tuple[Path, Glob]:
    """Where to start, and what to match below it. A glob's plain first parts are a path."""
    root = inside(context, path)
    if not glob and _WILD.search(path) and not root.exists():
        # Models often put the glob where the path goes.
        root, glob = inside(context, "."), path
    if not glob:
        return root, Glob()
    if len(glob) > LONGEST_GLOB:
        raise _too_much()
    parts = Path(glob).parts
    plain = [*takewhile(lambda part: not _WILD.search(part), parts)]
    if "/" in glob or glob in (".", ".."):
        root = inside(context, root / Path(*plain).expanduser())
        glob = "/".join(parts[len(plain) :]) or "**"
        anywhere = []
    else:
        anywhere = ["**"]
    alternatives = [*islice(_expanded(glob), MOST_ALTERNATIVES + 1)]
    if len(alternatives) > MOST_ALTERNATIVES:
        raise _too_much()
    if any(each.startswith("/") or ".." in each.split("/") for each in alternatives):
        raise outside(context, glob)
    return root, Glob([[*anywhere, *each.split("/")] for each in alternatives])


def _expanded(glob: str) -> Iterator[str]:
    if not (found := _BRACES.search(glob)):
        yield glob
        return
    for each in found[1].split(","):
        yield from _expanded(glob[: found.start()] + each + glob[found.end() :])


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    # Every place that the pattern can have reached, so that nothing is tried twice.
    reached = {0}
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if parts[at:] and fnmatchcase(parts[at], piece)}
        if not reached:
            return False
    return len(parts) in reached


def _too_much() -> InputError:
    return InputError("carl.usage.invalid", "That glob is too long.", "Try one such as *.csv.")
