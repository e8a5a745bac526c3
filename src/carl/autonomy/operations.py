"""`carl queue add`, `list`, `status` and `cancel`."""

import json
import time
from typing import Annotated, Any

from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.operation import About, Context, Event, operation
from carl_core.errors import InputError, Refused, too_new
from carl_core.redaction import mask
from carl_core.steps import new_id

FORMAT = 1
LONGEST = 64 * 1024
STATES = ("queued", "processing", "waiting", "done", "failed", "archived")
_COLUMNS = "id, status, priority, record"
Note = dict[str, Any]


@operation({"write"})
def add(
    context: Context,
    text: Annotated[
        str, About("What is to be done. `-` reads stdin.", positional=True, piped=True)
    ],
    priority: Annotated[int, About("The highest comes first.", metavar="N")] = 0,
) -> Note:
    for wrong, message, hint in (
        (not text.strip(), "The note is empty.", "Say what is to be done."),
        (len(text.encode()) > LONGEST, "A note is at most 64 KiB.", "Name a file in it instead."),
        (abs(priority) > 10**9, "--priority is at most a billion, either way.", "Try 1."),
    ):
        if wrong:
            raise InputError("carl.usage.invalid", message, hint)
    who = context.principal
    record = {"format": FORMAT, "content": mask(text), "result": None, "created": time.time()}
    record |= {"author": who.label, "identity": who.id, "cwd": str(context.cwd)}
    row = (new_id(), "queued", priority, json.dumps(record))
    with transaction() as db:
        query = f"INSERT INTO notes (project, {_COLUMNS}) VALUES (?, ?, ?, ?, ?)"
        db.execute(query, (_project(context), *row))
    context.emit(Event("info", "The note is kept. Nothing works the queue unasked."))
    return _note(*row)


@operation({"read"})
def list_notes(
    context: Context,
    everything: Annotated[bool, About("Include archived notes.", flag="--all")] = False,
) -> list[Note]:
    query = f"""SELECT {_COLUMNS} FROM notes WHERE project = ? AND (? OR status != 'archived')
        ORDER BY status != 'queued', priority DESC, number"""
    with transaction() as db:
        return [_note(*row) for row in db.execute(query, (_project(context), everything))]


@operation({"read"}, looks_at_record=True)
def status(context: Context) -> dict[str, int]:
    query = "SELECT status, count(*) FROM notes WHERE project = ? GROUP BY status"
    with transaction() as db:
        return dict.fromkeys(STATES, 0) | dict(db.execute(query, (_project(context),)))


@operation({"write"})
def cancel(
    context: Context,
    note: Annotated[str, About("Its id, a unique prefix, or `last`.", positional=True)],
) -> Note:
    query = f"""SELECT {_COLUMNS} FROM notes WHERE project = :project
        AND (:id = 'last' OR id >= :id AND id < :id || 'g') ORDER BY number DESC LIMIT 2"""
    with transaction() as db:
        rows = db.execute(query, {"project": _project(context), "id": note or "?"}).fetchall()
        if not rows or (len(rows) > 1 and note != "last"):
            code, fault = ("ambiguous", "more than one") if rows else ("not_found", "no")
            raise InputError(
                f"carl.queue.{code}", f"'{note}' names {fault} note.", "See `carl queue list`."
            )
        found = _note(*rows[0])
        if context.principal.is_agent and found["identity"] != context.principal.id:
            raise Refused(
                "carl.queue.not_yours", "An agent cancels only its own notes.", "Ask the person."
            )
        db.execute("UPDATE notes SET status = 'archived' WHERE id = ?", (found["id"],))
    return found | {"status": "archived"}


def _project(context: Context) -> str:
    return project_of(context).as_uri()


def _note(id: str, status: str, priority: int, record: str) -> Note:
    stored = json.loads(record)
    if (version := stored.pop("format")) > FORMAT:
        raise too_new(f"Note {id[:8]}", version, FORMAT)
    return {"id": id, "status": status, "priority": priority, **stored}
