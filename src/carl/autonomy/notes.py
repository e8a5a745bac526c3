"""A sticky note is a row of the database. What its work leaves behind is in a folder."""

import json
import os
import re
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from carl.runtime.index import GROUPS, OPERATIONS
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import to_json
from carl_core.hashing import hash_value

FORMAT = 1
STATES = ("queued", "processing", "waiting", "done", "failed", "archived")
_COLUMNS = ("id", "project", "status", "priority", "updated", "due", "lease", "wakes_on", "seconds")
_SELECT = f"SELECT {', '.join(_COLUMNS)}, record FROM notes"
_PRIVATE = ("project", "due", "lease", "wakes_on", "replies")


@dataclass
class Note:
    id: str
    project: str
    """Its folder, as a URI."""
    content: str
    created: float
    author: str
    identity: str | None
    """Of the agent that left it."""
    cwd: str
    status: str = "queued"
    priority: int = 0
    result: dict[str, Any] | None = None
    waiting: dict[str, Any] | None = None
    max_budget_usd: str = "5"
    max_minutes: float = 240
    ask_first: bool = False
    tries: int = 1
    """A retry is a new try, and has the caps anew."""
    seconds: float = 0
    """Worked in this try."""
    cost_usd: str = "0"
    failures: int = 0
    """In a row, with no progress between them."""
    updated: float = 0
    due: float = 0
    """When it may be claimed, when its lease ends, or when its provider is tried again."""
    lease: str | None = None
    wakes_on: str | None = None
    replies: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The person's, by the id of what was waited for."""
    proposal: dict[str, Any] | None = None
    """Of one that runs only if it is approved: `why`, and the evidence."""

    @property
    def kind(self) -> str:
        """`/tmp/rows.csv looks odd` is prose, and a slip such as `/trian` is not."""
        if not (found := re.match(r"\s*/([\w.-]+)(\s|$)", self.content)):
            return "prose"
        word = found[1]
        known = word in OPERATIONS or word in GROUPS
        return "commands" if known or not os.path.lexists(f"/{word}") else "prose"

    @property
    def root(self) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.project.removeprefix("file://"))))

    @property
    def start(self) -> Path:
        """Where its paths start. Workers and their checks go by the project."""
        return self.root if self.kind == "prose" else Path(self.cwd)

    @property
    def folder(self) -> Path:
        return user_state() / "notes" / self.id

    def reply_to(self, id: str) -> dict[str, Any] | None:
        """A no holds for the try in which it was said."""
        reply = self.replies.get(id)
        return reply if reply and (reply["approved"] or reply["tries"] == self.tries) else None

    def move_to(self, status: str) -> None:
        self.status, self.due = status, 0
        self.lease = self.wakes_on = self.waiting = None

    def fail(self, error: CarlError, result: dict[str, Any] | None = None) -> None:
        self.move_to("failed")
        self.result = (result or {}) | {"summary": error.message, "error": error.to_dict()}

    def shown(self) -> dict[str, Any]:
        known = {key: value for key, value in vars(self).items() if key not in _PRIVATE}
        return known | {"kind": self.kind, "updated": self.updated or self.created}


def insert(db: sqlite3.Connection, note: Note) -> None:
    row = _row(note)
    db.execute(f"INSERT INTO notes ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)


def save(db: sqlite3.Connection, note: Note) -> None:
    """Only in the transaction that read it."""
    row = _row(note)
    changes = ", ".join(f"{name} = :{name}" for name in row if name != "id")
    db.execute(f"UPDATE notes SET {changes} WHERE id = :id", row)


def select(db: sqlite3.Connection, where: str, *values: object) -> list[Note]:
    return [*map(_note, db.execute(f"{_SELECT} WHERE {where}", values).fetchall())]


def find(db: sqlite3.Connection, project: str, reference: str) -> Note:
    if reference == "last":
        # A proposal that turns up meanwhile doesn't take the place of the person's own note.
        latest = "project = ? AND {} ORDER BY number DESC LIMIT 1"
        found = select(db, latest.format("json_extract(record, '$.proposal') IS NULL"), project)
        found = found or select(db, latest.format("1"), project)
    else:
        # The + keeps SQLite to the index of ids, rather than one of the project's.
        where, prefix = "id >= ? AND id < ? AND +project = ? LIMIT 2", reference or "?"
        found = select(db, where, prefix, f"{prefix}g", project)
    if len(found) != 1:
        code, fault = ("ambiguous", "more than one") if found else ("not_found", "no")
        raise InputError(
            f"carl.queue.{code}", f"'{reference}' names {fault} note.", "See `carl queue list`."
        )
    return found[0]


def id_for(identity: str | None, call_id: str, text: str) -> str:
    """A call that is made again leaves no second note."""
    return hash_value([identity, call_id, text])[:16]


def is_task(db: sqlite3.Connection, note: Note) -> bool:
    """It came over A2A."""
    return db.execute("SELECT 1 FROM tasks WHERE note = ?", (note.id,)).fetchone() is not None


def is_caller(db: sqlite3.Connection, identity: str | None) -> bool:
    """It has sent a task over A2A."""
    return db.execute("SELECT 1 FROM tasks WHERE caller = ?", (identity,)).fetchone() is not None


def counts(db: sqlite3.Connection, project: str) -> dict[str, int]:
    query = "SELECT status, count(*) FROM notes WHERE project = ? GROUP BY status"
    return dict.fromkeys(STATES, 0) | dict(db.execute(query, (project,)))


def _row(note: Note) -> dict[str, Any]:
    note.updated = time.time()
    record = {it.name: getattr(note, it.name) for it in fields(note) if it.name not in _COLUMNS}
    columns = {name: getattr(note, name) for name in _COLUMNS}
    return columns | {"record": to_json({"format": FORMAT, **record})}


def _note(row: Sequence[Any]) -> Note:
    stored = json.loads(row[-1])
    if (version := stored.pop("format")) > FORMAT:
        raise too_new(f"Note {row[0][:8]}", version, FORMAT)
    # One from before notes were worked was left with no thought that it might train.
    stored.setdefault("ask_first", True)
    return Note(**dict(zip(_COLUMNS, row[:-1], strict=True)), **stored)
