"""What the sentinels go by. It is in the user's state, which no agent can reach."""

import json
import zlib
from pathlib import Path
from typing import Any

from carl.runtime.access.lineage import root_session
from carl.runtime.database import transaction
from carl.runtime.sentinels.baseline import Baseline
from carl_core.errors import too_new

FORMAT = 1


def baseline_project(session: str, folder: Path | None) -> str | None:
    """A delegate in a subfolder shares its parent's baseline, which is the older."""
    # So does a connection, or connecting again would have an edited grader accepted.
    session = root_session(session)
    query = "SELECT project FROM baselines WHERE session = ? ORDER BY rowid"
    with transaction() as db:
        projects: list[str] = [json.loads(name) for (name,) in db.execute(query, (session,))]
    return next((each for each in projects if not folder or folder.is_relative_to(each)), None)


def keep_baseline(session: str, baseline: Baseline, *, replace: bool = False) -> None:
    session, packed = root_session(session), zlib.compress(_dumped(vars(baseline)).encode(), 1)
    with transaction() as db:
        if replace:
            db.execute("DELETE FROM baselines WHERE session = ?", (session,))
        # Of two first steps at once, neither acts before one baseline is here.
        row = (session, json.dumps(baseline.project), packed)
        db.execute("INSERT OR IGNORE INTO baselines VALUES (?, ?, ?)", row)


def baseline(session: str, folder: Path | None) -> Baseline | None:
    if (project := baseline_project(session, folder)) is None:
        return None
    query = "SELECT baseline FROM baselines WHERE session = ? AND project = ?"
    key = (root_session(session), json.dumps(project))
    with transaction() as db:
        (packed,) = db.execute(query, key).fetchone()
    return Baseline(**_loaded(zlib.decompress(packed)))


def require(session: str, required: dict[str, Any]) -> None:
    with transaction() as db:
        db.execute(
            "INSERT OR REPLACE INTO requirements VALUES (?, ?)", (session, _dumped(required))
        )


def required(session: str) -> dict[str, Any]:
    """A connection has its token's, unless the person has given it others."""
    query = """SELECT required FROM requirements WHERE session IN (:own, :root)
        ORDER BY session != :own"""
    sessions = {"own": session, "root": root_session(session)}
    with transaction() as db:
        row = db.execute(query, sessions).fetchone()
    return _loaded(row[0]) if row else {}


def observe(step: str, session: str, facts: dict[str, Any]) -> None:
    with transaction() as db:
        row = (session, step, _dumped(facts))
        db.execute("INSERT OR REPLACE INTO observations VALUES (?, ?, ?)", row)


def observed(session: str) -> dict[str, dict[str, Any]]:
    query = "SELECT step, facts FROM observations WHERE session = ?"
    with transaction() as db:
        return {step: _loaded(facts) for step, facts in db.execute(query, (session,))}


def _dumped(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **fields})


def _loaded(text: str | bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    if (version := fields.pop("format")) > FORMAT:
        raise too_new("A session's record", version, FORMAT)
    return fields
