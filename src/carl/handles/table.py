"""Handles in the database, so that they last from one `carl` command to the next."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core.errors import too_new
from carl_core.vault import Handle, Holder

FORMAT = 1
Record = dict[str, Any]
ANYONE = Holder("", may_use_any=True)
"""For CARL's own bookkeeping."""
_ENDED = "json_extract(record, '$.ended')"


def holder(context: Context) -> Holder:
    who = context.principal
    if who.is_agent:
        return Holder(who.id or who.label, context.chain, name=who.label)
    return Holder(who.label, context.chain, may_use_any=True)


class Table:
    """A vault's store, for values that are JSON objects."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def add(self, handle: Handle[Record]) -> None:
        row = (handle.ref, self._kind, handle.owner, handle.expires, _written(handle))
        with transaction() as db:
            db.execute(
                "INSERT INTO handles (ref, kind, owner, expires, record) VALUES (?, ?, ?, ?, ?)",
                row,
            )

    def get(self, ref: str) -> Handle[Record] | None:
        return next(iter(self._where("ref = ?", ref)), None) if ref.isascii() else None

    def all(self) -> list[Handle[Record]]:
        return self._where("1")

    def due(self, now: float) -> list[Handle[Record]]:
        return self._where(f"expires <= ? AND {_ENDED} IS NULL", now)

    def change(
        self, ref: str, how: Callable[[Handle[Record]], Handle[Record]]
    ) -> Handle[Record] | None:
        with transaction() as db:
            row = db.execute("SELECT record FROM handles WHERE ref = ?", (ref,)).fetchone()
            if row is None:
                return None
            before = _parsed(row[0])
            after = how(before)
            db.execute(
                "UPDATE handles SET revoked = ?, record = ? WHERE ref = ?",
                (after.revoked, _written(after), ref),
            )
        return before

    def forget(self, ended_before: float) -> None:
        with transaction() as db:
            query = f"DELETE FROM handles WHERE kind = ? AND {_ENDED} < ?"
            db.execute(query, (self._kind, ended_before))

    def _where(self, condition: str, *values: object) -> list[Handle[Record]]:
        query = f"SELECT record FROM handles WHERE kind = ? AND {condition} ORDER BY rowid"
        with transaction() as db:
            rows = db.execute(query, (self._kind, *values)).fetchall()
        return [_parsed(text) for (text,) in rows]


def _written(handle: Handle[Record]) -> str:
    return json.dumps({"format": FORMAT, **asdict(handle)})


def _parsed(text: str) -> Handle[Record]:
    stored = json.loads(text)
    if (version := stored.pop("format")) > FORMAT:
        raise too_new("A handle", version, FORMAT)
    return Handle(**stored)
