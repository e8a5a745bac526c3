"""A deployment's artifacts: its text, and the one that it replaces as the version before."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import yaml

from carl.genome import life
from carl.genome.artifact import Artifact, Kind, Provenance, content_id
from carl.genome.catalogue import Catalogue
from carl.genome.library import Library
from carl.genome.sources import DEPLOYMENT_FILE, TEXT_FILE, outcome_of
from carl.runtime.deployments import table
from carl.runtime.deployments.table import Deployment
from carl.runtime.operation import Context
from carl_core.files import to_json

SKILL = "skill:"
LICENCE = "proprietary"
Role = Literal["before", "canary", "live"]


class Shelf(Library):
    """The library, for the one party that may move a deployed prompt."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.sees_all = True

    @contextmanager
    def catalogue(self) -> Iterator[Catalogue]:
        with super().catalogue() as rows:
            rows.is_deploying = True
            yield rows

    def require_own(self, artifact: Artifact) -> Artifact:
        return artifact


def free_name(rows: Catalogue, record: Mapping[str, Any], earlier: list[Deployment]) -> str:
    """A target keeps its name, unless something else has taken it."""
    wanted = f"{_task(record)}.prompt" if record["kind"] == "task" else f"agent.{record['target']}"
    stem = re.sub(r"[^\w.-]+", "-", wanted, flags=re.ASCII).lstrip("_.-")[:44] or "prompt"
    own = {id for each in earlier for id in (each.artifact, each.replaced)}
    for name in [*(each.name for each in earlier[:1]), stem]:
        holder = rows.holder(name)
        is_anothers = any(
            each.name == name and each not in earlier for each in table.select(rows.db, "1")
        )
        if (not holder or holder.id in own) and not (is_anothers or rows.holder(_canary(name))):
            return name
    return f"{stem}-{secrets.token_hex(3)}"


def _task(record: Mapping[str, Any]) -> str:
    is_named = record["name"] != record["target"]
    return str(record["name"]) if is_named else Path(record["project"]).name


def _canary(name: str) -> str:
    return f"{name}.canary"


def _kind(it: Deployment) -> tuple[Kind, str]:
    return ("skill", "SKILL.md") if it.target.startswith(SKILL) else ("prompt", TEXT_FILE)


def _content(it: Deployment, role: Role) -> dict[str, bytes]:
    # An id is the hash of the files, and the same text may be deployed in two places, or twice.
    mark = to_json({"evolution": it.evolution, "role": role, "nonce": it.nonce})
    text = it.before if role == "before" else it.text
    if it.target.startswith(SKILL):
        # Only its body is evolved. With this head, what is exported is a whole skill.
        head = {"name": it.target.removeprefix(SKILL), "description": it.about}
        text = f"---\n{yaml.safe_dump(head, sort_keys=False, allow_unicode=True)}---\n\n{text}\n"
    return {_kind(it)[1]: text.encode(), DEPLOYMENT_FILE: mark.encode()}


def _id(it: Deployment, role: Role) -> str:
    content = _content(it, role).items()
    return content_id(
        _kind(it)[0], {k: {"sha256": hashlib.sha256(v).hexdigest()} for k, v in content}
    )


def plan(rows: Catalogue, it: Deployment) -> None:
    """The block names the artifacts, and is signed before they are added."""
    holder = rows.holder(it.name)
    known = table.with_artifact(rows.db, holder.id) if holder else []
    texts = {id: text for k in known for id, text in ((k.artifact, k.text), (k.replaced, k.before))}
    it.replaced = holder.id if holder and texts.get(holder.id) == it.before else _id(it, "before")
    it.artifact = _id(it, "canary" if it.share else "live")
    if it.share:
        it.canary_artifact = it.artifact


def add(shelf: Shelf, it: Deployment, record: Mapping[str, Any]) -> None:
    with shelf.catalogue() as rows:
        holder, has_before = rows.holder(it.name), rows.get(it.replaced)
    told: dict[str, Any] = {
        # No agent's, or it would be that agent's to change.
        "creator": f"evolution:{it.evolution}",
        "licence": LICENCE,
        "source": it.target,
        **{key: (it.model or {}).get(key) for key in ("base", "revision")},
    }
    kind = _kind(it)[0]
    about = f"The system prompt of {_task(record)}" if it.file else f"The agent's {it.target}"
    if not has_before:
        earlier = holder.id if holder else None
        made = Provenance(method="in use before", supersedes=earlier, **told)
        shelf.add(kind, _content(it, "before"), it.name, f"{about}.", made)
    made = Provenance(
        method="evolve",
        artifacts=(it.replaced,),
        outcome=outcome_of(record["gate"]),
        supersedes=None if it.share else it.replaced,
        **told,
    )
    if it.share:
        shelf.add(kind, _content(it, "canary"), _canary(it.name), f"{about}, on trial.", made)
    else:
        shelf.add(kind, _content(it, "live"), it.name, f"{about}, evolved.", made)


def retire_canary(rows: Catalogue, it: Deployment, why: str, successor: str | None = None) -> None:
    if canary := rows.get(it.canary_artifact):
        rows.move(canary, "retired", why, successor=successor, pinned=False)


def take_back(rows: Catalogue, it: Deployment) -> None:
    retire_canary(rows, it, "rolled back")
    if (artifact := rows.get(it.artifact)) and artifact.state != "retired":
        life.rollback(rows, artifact)
