"""A deployment's row. Each function works within the caller's transaction."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal

from carl_core.files import to_json
from carl_core.sequential import Arm, Trial

Status = Literal["pending", "canary", "live", "superseded", "withdrawn", "rolled_back"]
"""`pending` is approved, and on its way to `canary` or `live`."""
IN_EFFECT: tuple[Status, ...] = ("canary", "live")
OPEN: tuple[Status, ...] = ("pending", *IN_EFFECT)


@dataclass
class Deployment:
    evolution: str
    project: str
    target: str
    kind: str
    text: str
    before: str
    """The text that it was compared with."""
    file: str | None
    model: dict[str, Any] | None
    """Of a task prompt: what it was evolved with."""
    name: str
    """In the library."""
    nonce: str
    """Part of its artifacts, so that nobody can add one of them first."""
    about: str = ""
    """Of a skill: its description."""
    status: Status = "pending"
    share: float | None = None
    artifact: str = ""
    replaced: str = ""
    """The artifact that holds `before`."""
    canary_artifact: str | None = None
    approved_by: str = ""
    level: str = ""
    block: dict[str, Any] = field(default_factory=dict)
    """The step that the ledger must hold before this takes effect."""
    time: float | None = None
    """When it last took effect."""
    why: str | None = None
    """It ended."""
    trial: Trial = field(default_factory=Trial)


def select(db: Connection, condition: str, *values: object) -> list[Deployment]:
    """Newest first."""
    query = f"SELECT record FROM deployments WHERE {condition} ORDER BY number DESC"
    return [_parsed(json.loads(record)) for (record,) in db.execute(query, values)]


def _parsed(record: dict[str, Any]) -> Deployment:
    trial = {key: Arm(**it) if isinstance(it, dict) else it for key, it in record["trial"].items()}
    return Deployment(**record | {"trial": Trial(**trial)})  # type: ignore[arg-type]


def status_in(statuses: Sequence[Status]) -> str:
    return f"status IN ({', '.join(map(repr, statuses))})" if statuses else "1"


def get(db: Connection, evolution: str) -> Deployment | None:
    return next(iter(select(db, "evolution = ?", evolution)), None)


def of_project(db: Connection, project: Path, statuses: Sequence[Status]) -> list[Deployment]:
    return select(db, f"project = ? AND {status_in(statuses)}", project.as_uri())


def of_target(
    db: Connection, project: Path, target: str, statuses: Sequence[Status] = ()
) -> list[Deployment]:
    condition = f"project = ? AND target = ? AND {status_in(statuses)}"
    return select(db, condition, project.as_uri(), json.dumps(target))


def with_artifact(db: Connection, id: str) -> list[Deployment]:
    parts = (
        f"json_extract(record, '$.{it}')" for it in ("artifact", "replaced", "canary_artifact")
    )
    return select(db, f"? IN ({', '.join(parts)})", id)


def for_weights(db: Connection, sha256: str) -> list[Deployment]:
    """The task prompts in effect that were evolved with this adapter."""
    evolved_with = "json_extract(record, '$.model.adapter_sha256') = ?"
    return select(db, f"{status_in(IN_EFFECT)} AND {evolved_with}", sha256)


def save(db: Connection, it: Deployment) -> None:
    # As a URI and as JSON, since a path need not be UTF-8.
    target = (Path(it.project).as_uri(), json.dumps(it.target))
    db.execute(
        "INSERT INTO deployments (evolution, project, target, status, record) VALUES (?,?,?,?,?)"
        " ON CONFLICT (evolution) DO UPDATE SET status = excluded.status, record = excluded.record",
        (it.evolution, *target, it.status, to_json(asdict(it))),
    )
    if it.status != "canary":
        db.execute("DELETE FROM canary_units WHERE evolution = ?", (it.evolution,))
