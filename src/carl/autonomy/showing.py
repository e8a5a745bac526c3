"""A note as a result. An agent sees less of those that aren't its own."""

from typing import Any

from carl.autonomy import ending, notes
from carl.autonomy.heartbeat import roster
from carl.autonomy.notes import Note
from carl.runtime import trust
from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError

Shown = dict[str, Any]


def queued(context: Context, note: Note) -> Shown:
    with transaction() as db:
        beating = bool(roster.working(db, note.project))
    if not beating:
        said = "No heartbeat is running, so nothing works the note yet. "
        context.emit(Event("no_heartbeat", f"{said}`carl heartbeat start` starts one."))
    if note.kind == "prose" and not trust.is_trusted(project_of(context)):
        message = "This folder isn't trusted, so a note in prose waits until it is."
        hint = "Run `carl trust acknowledge`."
        context.warn_of(CarlError("carl.trust.read_only", message, hint))
    return shown(context, note) | {"heartbeat": beating}


def shown(context: Context, note: Note) -> Shown:
    told = note.shown() | {"hint": ending.what_to_do(note) or None}
    if may_read(context, note):
        return told
    with transaction() as db:
        if notes.is_task(db, note) or notes.is_caller(db, context.principal.id):
            told |= {"content": "[someone else's]", "proposal": None}
    return told | {"result": None, "waiting": None, "hint": None}


def may_read(context: Context, note: Note) -> bool:
    """Someone else's note may have read what this agent may not."""
    return not context.principal.is_agent or note.identity == context.principal.id
