"""The effects of Claude Code's own tools."""

import re
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path

from carl.bridges.hosts.effects import Arguments, Rule, bad_call, kept_in, paths, reaching, text_of
from carl.runtime.operation import UNCONFINED, Use
from carl_core.paths import real

_RUN_LATER = {".claude", ".mcp.json"}
"""These name hooks and servers, which Claude Code starts with no tool call."""
_PLAIN_GLOB = re.compile(r"(?:\*\*/)?([\w.*-]+)")


def _read(given: Arguments, cwd: Path) -> Iterator[Use]:
    yield from (Use("read", path) for path in paths(text_of(given, "file_path"), cwd))


def _writing(key: str, *, reads: bool) -> Rule:
    def uses(given: Arguments, cwd: Path) -> Iterator[Use]:
        for path in paths(text_of(given, key), cwd):
            yield from [Use("write", path), *[Use("read", path)] * reads]
            for each in (path, real(path)):
                parts = each.relative_to(cwd).parts if each.is_relative_to(cwd) else each.parts
                if _RUN_LATER.intersection(map(str.casefold, parts)):
                    yield UNCONFINED

    return uses


def _grep(given: Arguments, cwd: Path) -> Iterator[Use]:
    plain = _PLAIN_GLOB.fullmatch(text_of(given, "glob", "*"))
    names = plain[1].lower() if plain else "*"
    for path in paths(text_of(given, "path", "."), cwd):
        yield Use("read", path)
        # It searches hidden files too, but follows no link that it comes upon.
        found = (it for it in kept_in(path) if it.is_dir() or fnmatch(it.name.lower(), names))
        yield from (Use("read", each) for each in found)


def _glob(given: Arguments, cwd: Path) -> Iterator[Use]:
    parts = Path(text_of(given, "pattern")).parts
    fixed = [*takewhile(lambda part: not re.search(r"[*?\[{]", part), parts)]
    if re.search(r"\.\.|^\{[/~]|^\{.*,[/~]", "/".join(parts[len(fixed) :])):
        raise bad_call("After its first wildcard, a pattern may not leave its folder.")
    for folder in paths(text_of(given, "path", "."), cwd):
        yield from (Use("read", path) for path in paths(str(Path(*fixed)), folder))


RULES: dict[str, Rule] = {
    "Read": _read,
    "Grep": _grep,
    "Glob": _glob,
    "Write": _writing("file_path", reads=False),
    "Edit": _writing("file_path", reads=True),
    "NotebookEdit": _writing("notebook_path", reads=True),
    "WebFetch": lambda given, cwd: reaching(text_of(given, "url")),
    # These touch only the conversation.
    **{name: lambda given, cwd: () for name in ("TodoWrite", "ToolSearch", "AskUserQuestion")},
}
