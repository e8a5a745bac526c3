"""The house rules for a session: the user's own, then the project's."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from carl.agent.rules import files
from carl.agent.rules.marks import outline
from carl_core.errors import CarlError
from carl_core.redaction import mask

ROOM = {"user": 8000, "project": 16000}
"""In characters. Each has its own, so that a long project file can't crowd out the user's."""
Warn = Callable[[CarlError], None]


@dataclass(frozen=True)
class Source:
    scope: str
    file: str
    text: str
    cut: bool


def rules_text(project: Path | None, intent: str, warn: Warn) -> str:
    """The same bytes for the same files. With no project, only the user's own."""
    parts = []
    for source in sources(project, intent, warn):
        name = "the person's own file" if source.scope == "user" else Path(source.file).name
        rest = "\n\n(The rest was too long to load.)" * source.cut
        parts.append(f"From {name}:\n\n{source.text}{rest}")
    return "\n\n".join(parts)


def sources(project: Path | None, intent: str, warn: Warn) -> list[Source]:
    own = [file for file in [files.users_file()] if os.path.lexists(file)]
    theirs = files.present(project) if project else []
    return [
        *_load("user", own, None, intent, warn),
        *_load("project", theirs, project, intent, warn),
    ]


def _load(
    scope: str, found: list[Path], project: Path | None, intent: str, warn: Warn
) -> Iterator[Source]:
    room, seen = ROOM[scope], {""}
    for file in found:
        try:
            content = files.read(files.followed(file, project))
        except CarlError as error:
            warn(CarlError(error.code, f"House rules were left out: {error.message}", error.hint))
            continue
        text = re.sub(r"\n{3,}", "\n\n", mask(outline(content.plain).applying(intent)))
        # One file is often a copy of the other, or a link to it.
        if text in seen:
            continue
        seen.add(text)
        if line := content.odd_line:
            warn(files.not_utf8(f"{file}, line {line}, is not UTF-8, so some letters are lost"))
        if cut := len(text) > room or not content.whole:
            text = text[:room].rpartition("\n")[0] or text[:room]
            warn(_too_long(file, scope, len(text)))
        room -= len(text)
        yield Source(scope, str(file), text, cut)


def _too_long(file: Path, scope: str, loaded: int) -> CarlError:
    return CarlError(
        "carl.rules.too_long",
        f"Only the first {loaded:,} characters of {file} are loaded: the {scope}'s house rules "
        f"may take {ROOM[scope]:,}.",
        "Shorten it, or mark sections for an intent, as in `## Training [train]`.",
    )
