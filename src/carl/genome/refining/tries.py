"""The record of tries at refining: how many there were, and which feedback they have had."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from carl.genome import store
from carl.genome.artifact import Artifact
from carl.genome.library import Library
from carl.runtime import locking
from carl.runtime.database import transaction
from carl_core import student
from carl_core.comparison import CONFIDENCE
from carl_core.errors import CarlError

BUSY = "carl.genome.busy"
ROWS = "traffic.jsonl"
"""In a try's folder."""
_OF_VERSIONS = "artifact IN (SELECT value FROM json_each(?))"


def versions(library: Library, artifact: Artifact) -> list[str]:
    """It, and those that it replaced. One that was rolled back is not among them."""
    found = [artifact.id]
    with library.catalogue() as rows:
        while (earlier := rows.get(artifact.previous)) and earlier.id not in found:
            found.append((artifact := earlier).id)
    return found


def alone(artifact: Artifact) -> AbstractContextManager[None]:
    (lock := store.root() / "locks" / f"refining-{artifact.id}").mkdir(parents=True, exist_ok=True)
    message = f"Another command is refining {artifact.label}."
    return locking.alone(lock, CarlError(BUSY, message, "Try again when it has ended."))


def begin(artifact: Artifact, rated: float, folder: Path) -> None:
    with transaction() as db:
        db.execute(
            "INSERT INTO refinements (artifact, rated, folder) VALUES (?, ?, ?)"
            " ON CONFLICT (folder) DO UPDATE SET rated = max(rated, excluded.rated)",
            (artifact.id, rated, str(folder)),
        )


def number(artifact: Artifact, folder: Path) -> int:
    """Of the tries on this version that got a verdict, with this one as the last."""
    query = """SELECT count(*) FROM refinements
        WHERE artifact = ? AND folder != ? AND outcome IS NOT NULL"""
    with transaction() as db:
        return int(db.execute(query, (artifact.id, str(folder))).fetchone()[0]) + 1


def end(folder: Path, outcome: str) -> None:
    with transaction() as db:
        db.execute("UPDATE refinements SET outcome = ? WHERE folder = ?", (outcome, str(folder)))


def low_end(comparison: dict[str, Any], tries: int) -> float:
    """The interval's low end, where try k may win by luck only 1/k² as often as the first.

    However many tries there are, their chances add up to 1.64 times the first's 2.5%.
    """
    chance, freedom = 1 - CONFIDENCE, comparison["n"] - 1
    wider = student.point(chance / tries**2, freedom) / student.point(chance, freedom)
    return float(comparison["gain"] - wider * (comparison["gain"] - comparison["low"]))


def untried(versions: Sequence[str]) -> tuple[int, float]:
    """How many good outcomes no try has had, and the time up to which an idle try takes them.

    One that was cut off keeps its time, so that it goes on from its checkpoint and gets done.
    """
    ids = json.dumps(versions)
    with transaction() as db:
        query = f"SELECT max(rated) FROM refinements WHERE {_OF_VERSIONS} AND outcome IS NOT NULL"
        tried = db.execute(query, (ids,)).fetchone()[0] or 0
        query = f"SELECT count(*), max(rated) FROM traffic WHERE is_good AND {_OF_VERSIONS}"
        count, newest = db.execute(f"{query} AND rated > ?", (ids, tried)).fetchone()
        query = "SELECT max(rated) FROM refinements WHERE artifact = ? AND folder IS NULL"
        (begun,) = db.execute(f"{query} AND rated > ?", (versions[0], tried)).fetchone()
    return count, begun or newest or 0


def note_idle(artifact: str, rated: float, outcome: str | None = None) -> None:
    """With an outcome, that feedback has had its try, even if no run came of it."""
    with transaction() as db:
        query = "DELETE FROM refinements WHERE artifact = ? AND folder IS NULL AND outcome IS NULL"
        db.execute(query, (artifact,))
        query = "INSERT INTO refinements (artifact, rated, outcome) VALUES (?, ?, ?)"
        db.execute(query, (artifact, rated, outcome))
