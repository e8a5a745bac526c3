"""A project's sources and their passages, in the database."""

import json
import sqlite3
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from carl.agent.sources.passages import Passage, size
from carl.runtime.database import transaction
from carl_core.errors import CarlError, InputError
from carl_core.hashing import hash_value

FORMAT = 1
PER_PROJECT = 16_000_000

Record = dict[str, Any]


def _id(project: Path, name: str) -> str:
    return hash_value([project.as_uri(), name])


def _records(db: sqlite3.Connection, project: Path) -> list[Record]:
    rows = db.execute("SELECT record FROM sources WHERE project = ?", (project.as_uri(),))
    records = [json.loads(record) for (record,) in rows]
    if any(each.pop("format") > FORMAT for each in records):
        message = "A newer CARL ingested something in this project."
        raise CarlError("carl.format.too_new", message, "Upgrade CARL.")
    return sorted(records, key=lambda each: -each["time"])


def records(project: Path) -> list[Record]:
    with transaction() as db:
        return _records(db, project)


def keep(project: Path, about: Record, passages: Sequence[Passage]) -> Record:
    """In place of what that source had, and only as much as the project has room for."""
    with transaction() as db:
        before = _records(db, project)
        others = [each for each in before if each["source"] != about["source"]]
        room = PER_PROJECT - sum(each["characters"] for each in others)
        kept = passages[: bisect_right([*accumulate(len(each.text) for each in passages)], room)]
        full = f"A project's sources may have {PER_PROJECT:,} characters in all"
        if not kept:
            raise InputError("carl.context.full", f"{full}.", "`context remove` makes room.")
        record: Record = about | {
            "files": len({each.place.rpartition(":")[0] for each in kept}),
            "passages": len(kept),
            "characters": size(kept),
            "time": time.time(),
        }
        if len(kept) < len(passages):
            note = f"{full}, so this one is cut at {passages[len(kept)].place}. Remove another."
            record |= {"complete": False, "notes": [*record["notes"], note]}
        id = _id(project, about["source"])
        _delete(db, id)
        stored = json.dumps({"format": FORMAT, **record})
        db.execute("INSERT INTO sources VALUES (?, ?, ?)", (id, project.as_uri(), stored))
        rows = ((id, number, *each) for number, each in enumerate(kept))
        db.executemany("INSERT INTO passages VALUES (?, ?, ?, ?)", rows)
    return record | {"replaced": len(others) < len(before)}


def passages_of(project: Path, name: str) -> list[Passage]:
    query = "SELECT place, text FROM passages WHERE source = ? ORDER BY number"
    with transaction() as db:
        return [Passage(*row) for row in db.execute(query, (_id(project, name),))]


def remove(project: Path, name: str) -> None:
    with transaction() as db:
        _delete(db, _id(project, name))


def _delete(db: sqlite3.Connection, id: str) -> None:
    db.execute("DELETE FROM sources WHERE id = ?", (id,))
    db.execute("DELETE FROM passages WHERE source = ?", (id,))
