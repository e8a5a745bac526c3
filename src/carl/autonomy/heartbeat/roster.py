"""Which heartbeats a project has."""

import json
import os
import sqlite3
import time
from dataclasses import dataclass
from typing import Any

from carl.runtime.runs import has_ended, on_this_host
from carl_core.steps import new_id

SILENT_SECONDS = 300
"""One on another machine can't be looked at, and is taken for dead after this long."""


@dataclass(frozen=True)
class Heartbeat:
    id: str
    process: dict[str, Any]
    started: float
    beat: float | None
    until_empty: bool
    stopped: float | None
    """When it was asked to stop."""


def live(db: sqlite3.Connection, project: str) -> list[Heartbeat]:
    query = """SELECT id, process, started, beat, until_empty, stopped FROM heartbeats
        WHERE project = ? AND NOT ended ORDER BY started"""
    found = [
        Heartbeat(id, json.loads(process), started, beat, bool(until_empty), stopped)
        for id, process, started, beat, until_empty, stopped in db.execute(query, (project,))
    ]
    return [each for each in found if not (has_ended(each.process) or _is_lost(each))]


def working(db: sqlite3.Connection, project: str) -> list[Heartbeat]:
    """Those that will take another note."""
    return [each for each in live(db, project) if not each.stopped]


def enrol(db: sqlite3.Connection, project: str, pid: int, *, until_empty: bool) -> str:
    """One that was started in the background is enrolled already, by whoever started it."""
    process, alive = on_this_host(pid), live(db, project)
    for each in alive:
        same = all(each.process[key] == process[key] for key in ("pid", "host"))
        if same and each.beat is None:
            return each.id
    query = """DELETE FROM heartbeats
        WHERE project = ? AND id NOT IN (SELECT value FROM json_each(?))"""
    db.execute(query, (project, json.dumps([each.id for each in alive])))
    row = (new_id(), project, json.dumps(process), time.time(), until_empty)
    db.execute("INSERT INTO heartbeats VALUES (?, ?, ?, ?, NULL, ?, NULL, 0)", row)
    return row[0]


def beat(db: sqlite3.Connection, id: str) -> tuple[bool, bool] | None:
    """Whether it is to stop now, and whether once the queue is empty. None if it is unknown."""
    query = "UPDATE heartbeats SET beat = ? WHERE id = ? RETURNING stopped IS NOT NULL, until_empty"
    rows = db.execute(query, (time.time(), id)).fetchall()
    return (bool(rows[0][0]), bool(rows[0][1])) if rows else None


def keep_on(db: sqlite3.Connection, id: str) -> None:
    db.execute("UPDATE heartbeats SET until_empty = 0 WHERE id = ?", (id,))


def ask_to_stop(db: sqlite3.Connection, project: str) -> None:
    db.execute("UPDATE heartbeats SET stopped = ? WHERE project = ?", (time.time(), project))


def last_stopped(db: sqlite3.Connection, project: str) -> float | None:
    query = "SELECT max(stopped) FROM heartbeats WHERE project = ?"
    stopped: float | None = db.execute(query, (project,)).fetchone()[0]
    return stopped


def leave(db: sqlite3.Connection, id: str) -> None:
    db.execute("UPDATE heartbeats SET ended = 1 WHERE id = ?", (id,))


def _is_lost(heartbeat: Heartbeat) -> bool:
    silence = time.time() - (heartbeat.beat or heartbeat.started)
    return bool(heartbeat.process["host"] != os.uname().nodename and silence > SILENT_SECONDS)
