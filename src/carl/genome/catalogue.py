"""The artifacts' rows, within one transaction. Nothing here asks who is looking."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from carl.genome.artifact import SHORT, Artifact, State
from carl.runtime.database import transaction
from carl_core.errors import InputError
from carl_core.files import to_json
from carl_core.steps import Chain, Draft

MOVE = "genome.move"
_CHANGING = ("state", "moved", "successor", "previous", "pinned", "used")
_SELECT = f"SELECT id, record, {', '.join(_CHANGING)} FROM artifacts"


@contextmanager
def opened(chain: Chain) -> Iterator["Catalogue"]:
    with transaction() as db:
        catalogue = Catalogue(db, chain.actor)
        yield catalogue
    # A step is stored in a transaction of its own.
    for draft in catalogue.steps:
        chain.add(chain.finish(draft, 0))


class Catalogue:
    def __init__(self, db: sqlite3.Connection, actor: str) -> None:
        self.db, self._actor = db, actor
        self.steps: list[Draft] = []
        self.is_deploying = False
        """Only then may a deployed prompt be moved."""

    def select(self, condition: str = "1", *values: object) -> list[Artifact]:
        """Newest first."""
        rows = self.db.execute(f"{_SELECT} WHERE {condition} ORDER BY number DESC", values)
        return [_artifact(*row) for row in rows]

    def get(self, id: str | None) -> Artifact | None:
        return next(iter(self.select("id = ?", id)), None)

    def holder(self, name: str) -> Artifact | None:
        """Its earlier versions have the name too, and a successor."""
        held = self.select("name = ? AND successor IS NULL AND state != 'retired'", name)
        return held[0] if held else None

    def line_from(self, artifact: Artifact) -> list[Artifact]:
        """It, its successor, and so on."""
        line = [artifact]
        while (after := self.get(line[-1].successor)) and after not in line:
            line.append(after)
        return line

    def require_free(self, name: str, *but: str | None) -> None:
        if (holder := self.holder(name)) and holder.id not in but:
            raise InputError(
                "carl.genome.name_taken",
                f"Another artifact is called '{name}'.",
                f"Choose another name; or give --supersedes {name}, to add a new version of it.",
            )

    def insert(self, artifact: Artifact, why: str) -> Artifact:
        row = (artifact.id, artifact.name, artifact.kind, artifact.owner, artifact.state)
        self.db.execute(
            "INSERT INTO artifacts (id, name, kind, owner, state, moved, record)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*row, artifact.created, to_json(artifact.record())),
        )
        self._note(artifact, None, why)
        return replace(artifact, moved=artifact.created)

    def update(self, artifact: Artifact, **changes: Any) -> Artifact:
        settings = ", ".join(f"{column} = ?" for column in changes if column in _CHANGING)
        query = f"UPDATE artifacts SET {settings} WHERE id = ?"
        self.db.execute(query, (*changes.values(), artifact.id))
        return replace(artifact, **changes)

    def rewrite(self, artifact: Artifact, why: str) -> None:
        query = "UPDATE artifacts SET record = ? WHERE id = ?"
        self.db.execute(query, (to_json(artifact.record()), artifact.id))
        self._note(artifact, artifact.state, why)

    def move(self, artifact: Artifact, state: State, why: str, **changes: Any) -> Artifact:
        if state == artifact.state and all(getattr(artifact, k) == v for k, v in changes.items()):
            return artifact
        moved = self.update(artifact, state=state, moved=time.time(), **changes)
        self._note(moved, artifact.state, why)
        return moved

    def _note(self, artifact: Artifact, before: State | None, why: str) -> None:
        said = {"artifact": artifact.id[:SHORT], "from": before, "to": artifact.state, "why": why}
        draft = Draft(MOVE, said)
        self.db.execute(
            "INSERT INTO artifact_moves VALUES (?, ?, ?, ?, ?, ?, ?)",
            (artifact.id, draft.time, before, artifact.state, why, self._actor, draft.id),
        )
        self.steps.append(draft)

    def moves(self, id: str) -> list[dict[str, Any]]:
        query = (
            "SELECT time, before, after, why, actor, step FROM artifact_moves WHERE artifact = ?"
        )
        keys = ("time", "from", "to", "why", "actor", "step")
        rows = self.db.execute(f"{query} ORDER BY rowid", (id,))
        return [dict(zip(keys, row, strict=True)) for row in rows]


def _artifact(id: str, record: str, *changing: Any) -> Artifact:
    now = dict(zip(_CHANGING, changing, strict=True))
    now["pinned"] = bool(now["pinned"])
    return Artifact.from_record(json.loads(record), f"Artifact {id[:SHORT]}", **now)
