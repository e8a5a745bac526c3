"""A note's folder: how far its work has got, and what it said on the way."""

import json
from typing import Any

from carl.autonomy.notes import Note
from carl.runtime.operation import Event
from carl_core.errors import CarlError, too_new
from carl_core.files import read_lines, write_json

FORMAT = 1
"""Of every file in the folder, and of the supervisor's checkpoints."""
WORK, EVENTS, OUTPUT = "work.json", "events.jsonl", "output.log"


def prepare(note: Note) -> None:
    note.folder.parent.mkdir(mode=0o700, exist_ok=True)
    note.folder.mkdir(mode=0o700, exist_ok=True)


def work_of(note: Note) -> dict[str, Any]:
    if not (file := note.folder / WORK).exists():
        return {}
    try:
        work: dict[str, Any] = json.loads(file.read_bytes())
        version = int(work.pop("format"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        hint = "Restore it from a backup, or add the note anew."
        raise CarlError("carl.queue.damaged", f"Can't read {file}: {error!r}.", hint) from error
    if version > FORMAT:
        raise too_new(f"The work of note {note.id[:8]}", version, FORMAT)
    return work


def keep(note: Note, work: dict[str, Any]) -> None:
    write_json(note.folder / WORK, {"format": FORMAT, **work})


def events(note: Note, offset: int = 0) -> tuple[list[Event], int]:
    lines, end = read_lines(note.folder / EVENTS, offset)
    return [Event(**line) for line in lines], end
