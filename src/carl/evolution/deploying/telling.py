"""A deployment, as the person is told of it."""

from typing import Any

from carl.genome.library import Library
from carl.genome.refining import traffic
from carl.runtime.database import transaction
from carl.runtime.deployments import canaries, edits, table
from carl.runtime.deployments.table import Deployment
from carl_core.errors import CarlError

_TOLD = ("evolution", "target", "status", "name", "artifact", "replaced", "file", "share")


def standing(evolution: str) -> dict[str, Any] | None:
    with transaction() as db:
        if not (it := table.get(db, evolution)):
            return None
    told = {key: getattr(it, key) for key in (*_TOLD, "approved_by", "time", "why")}
    trial = canaries.counts(it) if it.canary_artifact else {"arms": None, "evidence": None}
    told["edited"] = bool(edits.notice_of(it))
    return told | {"autonomy": it.level, "block": it.block["id"], **trial}


def warn_of_limits(library: Library, it: Deployment) -> None:
    """What would keep a task prompt from reaching requests, or its canary from being judged."""
    if not it.model:
        return
    warn = library.context.warn_of
    if (weights := it.model["adapter_sha256"]) and not library.with_file(weights):
        message = "`carl serve` can't serve this prompt until its adapter is in the library."
        how = f"add {it.model['run']}" if it.model["run"] else f"import {it.model['adapter']}"
        hint = f"Run `carl genome {how} --name NAME --description TEXT`."
        warn(CarlError("carl.evolve.adapter_not_kept", message, hint))
    if it.share and not traffic.is_kept():
        message = "The canary is judged by feedback, which needs consent to traffic."
        warn(CarlError("carl.evolve.no_feedback", message, "Run `carl consent set traffic on`."))
