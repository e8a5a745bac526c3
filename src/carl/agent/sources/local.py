"""A file or a folder. The gate has judged its path, so the person's may be outside the project."""

import re
from functools import partial
from pathlib import Path

from carl.agent.files.confinement import opened
from carl.agent.files.walking import Walk, is_sensitive
from carl.agent.sources import documents
from carl.agent.sources.origins import Local
from carl.agent.sources.passages import PER_SOURCE, Gathering, rank
from carl.runtime.access.places import Places, project_of
from carl.runtime.operation import Context
from carl_core.errors import InputError, Refused

ROOM_FOR_TEXT = 4 * PER_SOURCE + (1 << 20)
"""In bytes: more than is kept in any encoding, so that a secret at the cut is seen whole."""


def refuse_sensitive(context: Context, origin: Local) -> None:
    """Whoever asks, since any agent in the project can search what is ingested."""
    place = Places(project_of(context)).of(origin.path)
    if place in ("sensitive", "state") or (place == "outside" and is_sensitive(origin.path.parts)):
        raise Refused(
            "carl.context.sensitive",
            f"{origin.name} is where keys are kept, so it is never ingested.",
            "Put what the agent should know in another file.",
        )


def gather(context: Context, origin: Local, gathering: Gathering) -> None:
    if re.fullmatch(r"[\w.-]+/[\w.-]+", origin.name) and not origin.path.parent.exists():
        hint = f"For a repository, give github:{origin.name}. For a model, hf:{origin.name}."
        raise InputError("carl.file.not_found", f"There is no {origin.name} here.", hint)
    if not origin.path.is_dir():
        gathering.add_only(origin.name, _content(context, origin.path))
        return
    walk = Walk(context, origin.path)
    gathering.left_out = walk.left_out
    found = {str(each.path.relative_to(origin.path)): each for each in walk}
    if not walk.complete:
        gathering.stop("There are too many files to look through them all.")
    for name in sorted(found, key=rank):
        if gathering.is_late():
            return
        read = partial(_content, context, found[name].path)
        gathering.offer(name, found[name].size, read, str(Path(origin.name, name)))


def _content(context: Context, path: Path) -> bytes:
    with opened(context, path) as file:
        start = file.read(1024)
        is_text = documents.kind_of(path.name, start) == "text"
        return start + file.read(ROOM_FOR_TEXT if is_text else documents.LARGEST)
