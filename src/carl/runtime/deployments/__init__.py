"""Which evolved prompts are in effect. This table is the truth, and no agent can write it."""

from pathlib import Path
from typing import Any

from carl.runtime.database import transaction
from carl.runtime.deployments import canaries, table
from carl.runtime.deployments.canaries import observe
from carl.runtime.deployments.table import Deployment
from carl.runtime.models import ModelSource
from carl_core.hashing import hash_file

WEIGHTS = "adapter_model.safetensors"

__all__ = ["for_model", "observe", "text_for", "versions"]


def text_for(project: Path, key: str, default: str, unit: str | None) -> str:
    """`unit` is a session, a note or a request, which a canary keeps in one arm."""
    with transaction() as db:
        found = {each.status: each for each in table.of_target(db, project, key, table.IN_EFFECT)}
        if unit and (canary := found.get("canary")) and canaries.enter(db, canary, unit):
            return canary.text
    return found["live"].text if "live" in found else default


def for_model(project: Path, source: ModelSource) -> Deployment | None:
    """The live task prompt that was evolved with these very weights."""
    with transaction() as db:
        live = table.of_project(db, project, ["live"])
    if not (live := [it for it in live if _is_on(it.model, source)]):
        return None
    file = Path(source.adapter, WEIGHTS) if source.adapter else None
    if file and not file.is_file():
        return None
    weights = hash_file(file) if file else None
    return next((it for it in live if it.model and it.model["adapter_sha256"] == weights), None)


def _is_on(model: dict[str, Any] | None, source: ModelSource) -> bool:
    if not model or model["base"] != source.base:
        return False
    return len({model["revision"], source.revision} - {None}) < 2


def versions(project: Path, key: str) -> list[str]:
    """Every text that a deployment has put in effect, for all or for a share. Oldest first."""
    with transaction() as db:
        found = table.of_target(db, project, key)
    return [*dict.fromkeys(each.text for each in reversed(found) if each.time)]
