"""Claiming notes. A claim is a lease, which ends if its heartbeat dies or stops renewing it."""

import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from carl.autonomy import notes
from carl.autonomy.notes import Note
from carl.runtime.database import transaction
from carl_core.errors import CarlError
from carl_core.steps import new_id

LEASE_SECONDS = 120
"""Well over the time for which a busy database is waited for."""
MOST_FAILURES = 5
OUTAGE_SECONDS = 300
_WAKING = {
    "request": """NOT EXISTS (SELECT 1 FROM approvals WHERE approvals.status = 'pending'
        AND approvals.id = json_extract(notes.record, '$.waiting.id'))""",
    "outage": "due <= :now",
    "trust": "1",
    "setup": "1",
}
_DIED = CarlError("carl.heartbeat.died", "The heartbeat that was working on it died.")


def claim(db: sqlite3.Connection, project: str, heartbeat: str) -> Note | None:
    where = "project = ? AND status = 'queued' AND due <= ? ORDER BY priority DESC, number LIMIT 1"
    for note in notes.select(db, where, project, time.time()):
        note.move_to("processing")
        note.lease, note.due = f"{heartbeat}.{new_id()}", time.time() + LEASE_SECONDS
        note.result = None
        notes.save(db, note)
        return note
    return None


def renew(note: Note) -> bool:
    """False if it was cancelled or taken back."""
    query = "UPDATE notes SET due = ?, seconds = ? WHERE id = ? AND lease = ?"
    with transaction() as db:
        values = (time.time() + LEASE_SECONDS, note.seconds, note.id, note.lease)
        return bool(db.execute(query, values).rowcount)


@contextmanager
def changing(claimed: Note) -> Iterator[Note | None]:
    """The note as it is now, or None if the lease is lost."""
    with transaction() as db:
        held = next(iter(notes.select(db, "id = ? AND lease = ?", claimed.id, claimed.lease)), None)
        yield held
        if held:
            notes.save(db, held)


def wait(note: Note, waiting: dict[str, Any]) -> None:
    note.move_to("waiting")
    note.waiting, note.wakes_on, note.failures = waiting, waiting["on"], 0
    note.due = time.time() + OUTAGE_SECONDS
    note.result = {"summary": waiting["message"], "error": None}


def stumble(note: Note, error: CarlError, *, pause: bool = True) -> None:
    """For a fault that may pass."""
    note.failures += 1
    if note.failures >= MOST_FAILURES:
        message = f"It failed {note.failures} times in a row. {error.message}"
        note.fail(CarlError(error.code, message, error.hint))
        return
    note.move_to("queued")
    note.due = time.time() + 2 ** (note.failures - 2) if pause else 0
    note.result = {"summary": f"It will be tried again. {error.message}", "error": error.to_dict()}


def lapsed(db: sqlite3.Connection, project: str, live: Collection[str]) -> list[Note]:
    held = notes.select(db, "project = ? AND status = 'processing'", project)
    return [it for it in held if holder(it) not in live or it.due < time.time()]


def holder(note: Note) -> str:
    return (note.lease or "").partition(".")[0]


def take_back(db: sqlite3.Connection, project: str, live: Collection[str]) -> list[Note]:
    for note in (found := lapsed(db, project, live)):
        stumble(note, _DIED, pause=False)
        notes.save(db, note)
    return found


def sleeping(db: sqlite3.Connection, project: str) -> set[str]:
    """The causes for which some note may be woken now, if the cause has passed."""
    return {on for on in _WAKING if _asleep(db, project, on, time.time(), limit=1)}


def wake(db: sqlite3.Connection, project: str, on: str, *, early: bool = False) -> None:
    for id in _asleep(db, project, on, time.time() + OUTAGE_SECONDS * early, limit=-1):
        (note,) = notes.select(db, "id = ?", id)
        note.move_to("queued")
        note.result = None
        notes.save(db, note)


def any_queued(db: sqlite3.Connection, project: str) -> bool:
    query = "SELECT 1 FROM notes WHERE project = ? AND status = 'queued' LIMIT 1"
    return db.execute(query, (project,)).fetchone() is not None


def left_unknowingly(db: sqlite3.Connection, project: str) -> int:
    """Under the format in which nothing worked the queue, which has no time of change."""
    query = """SELECT count(*) FROM notes INDEXED BY notes_by_change
        WHERE project = ? AND updated = 0 AND status = 'queued'"""
    return int(db.execute(query, (project,)).fetchone()[0])


def _asleep(db: sqlite3.Connection, project: str, on: str, now: float, limit: int) -> list[str]:
    query = f"""SELECT id FROM notes INDEXED BY notes_asleep
        WHERE project = :project AND wakes_on = :on AND {_WAKING[on]} LIMIT :limit"""
    values = {"project": project, "on": on, "now": now, "limit": limit}
    return [id for (id,) in db.execute(query, values)]
