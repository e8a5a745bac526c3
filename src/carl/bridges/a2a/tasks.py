"""The notes are the task store. A caller leaves, answers and cancels its own through the gate."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carl.autonomy import desk, notes
from carl.autonomy.heartbeat import roster
from carl.autonomy.notes import Note
from carl.runtime import gate
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core.errors import InputError, Refused
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt

OPEN = ("queued", "processing", "waiting")
_OWN = "id IN (SELECT note FROM tasks WHERE caller = ?)"
# What is counted, or looked up by its message's id, must still hold when the note is left.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Seen:
    note: Note
    context_id: str
    is_worked: bool
    """A heartbeat is running."""
    doing: str = ""


@dataclass(frozen=True)
class Caller:
    id: str
    token: str
    project: Path
    most_open: int

    def send(self, message_id: str, text: str, task: str, context_id: str) -> Seen:
        """With `task`, it is the answer to that one's question."""
        digest = hash_value([text, task])
        with _one_at_a_time:
            if earlier := self._earlier(message_id, digest):
                return self.look(earlier)
            if task:
                return self._answer(message_id, digest, text, task, context_id)
            self._check_room()
            id = notes.id_for(self.id, call_id := f"a2a.{hash_value(message_id)[:16]}", text)
            with transaction() as db:
                # First, so that no crash leaves a note that its caller can't see.
                row = (id, self.id, context_id or id)
                db.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?)", row)
            try:
                self._call("queue.add", {"text": text}, call_id)
            finally:
                with transaction() as db:
                    if not notes.select(db, "id = ?", id):
                        db.execute("DELETE FROM tasks WHERE note = ?", (id,))
            self._remember(message_id, digest, id)
        return self.look(id)

    def _answer(self, message_id: str, digest: str, text: str, task: str, context_id: str) -> Seen:
        if context_id not in ("", self.look(task).context_id):
            message, hint = "That task is of another context.", "Leave the contextId out."
            raise InputError("carl.usage.invalid", message, hint)
        self._call("queue.reply", {"note": task, "text": text})
        self._remember(message_id, digest, task)
        return self.look(task)

    def _earlier(self, message_id: str, digest: str) -> str | None:
        with transaction() as db:
            query = "SELECT digest, note FROM task_messages WHERE caller = ? AND id = ?"
            row = db.execute(query, (self.id, message_id)).fetchone()
        if row and row[0] != digest:
            message = "That messageId was used for another message."
            raise InputError("carl.usage.invalid", message, "Give each its own.")
        return str(row[1]) if row else None

    def _remember(self, message_id: str, digest: str, note: str) -> None:
        with transaction() as db:
            row = (self.id, message_id, digest, note)
            db.execute("INSERT OR IGNORE INTO task_messages VALUES (?, ?, ?, ?)", row)

    def _check_room(self) -> None:
        query = """SELECT count(*) FROM notes WHERE project = ? AND status IN (?, ?, ?)
            AND json_extract(record, '$.identity') = ?"""
        with transaction() as db:
            (count,) = db.execute(query, (self.project.as_uri(), *OPEN, self.id)).fetchone()
        if count >= self.most_open:
            message = f"You have {count} open tasks, and may have {self.most_open}."
            raise Refused("carl.a2a.too_many", message, "Wait for one to end, or cancel one.")

    def cancel(self, task: str) -> Seen:
        if self.look(task).note.status not in OPEN:
            raise InputError("carl.a2a.not_cancelable", "That task has ended.")
        self._call("queue.cancel", {"note": task})
        return self.look(task)

    def look(self, task: str) -> Seen:
        if not (found := self.all_tasks(task)):
            raise InputError("carl.a2a.not_found", f"You have no task '{excerpt(task, 80)}'.")
        seen = found[0]
        events = desk.events(seen.note)[0] if seen.note.status == "processing" else []
        doing = next((each.message for each in reversed(events) if each.message), "")
        return Seen(seen.note, seen.context_id, seen.is_worked, doing)

    def all_tasks(self, only: str | None = None) -> list[Seen]:
        """The one that changed last comes first."""
        query = "SELECT note, context FROM tasks WHERE caller = ?"
        with transaction() as db:
            if only is None:
                contexts = dict(db.execute(query, (self.id,)))
                found = notes.select(db, f"{_OWN} ORDER BY updated DESC, id DESC", self.id)
            else:
                contexts = dict(db.execute(f"{query} AND note = ?", (self.id, only)))
                found = notes.select(db, "id = ?", only) if contexts else []
            worked = bool(roster.working(db, self.project.as_uri()))
        return [Seen(note, contexts[note.id], worked) for note in found]

    def _call(self, name: str, arguments: dict[str, Any], call_id: str | None = None) -> None:
        gate.run(name, arguments, Context(self.project, tokens=(self.token,), call_id=call_id))
