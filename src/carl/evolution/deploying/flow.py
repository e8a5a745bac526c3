"""Deploying: the approval, its block, the config, the library, and last the table.

Each part can be done twice, so whoever comes after a kill does them all again.
"""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.evolution.deploying import configs, shelving, undoing
from carl.evolution.deploying.shelving import Shelf
from carl.evolution.deploying.telling import standing, warn_of_limits
from carl.evolution.record import Evolution
from carl.genome.sources import outcome_of
from carl.runtime.access.policy import autonomy, store
from carl.runtime.database import transaction
from carl.runtime.deployments import blocks, canaries, table
from carl.runtime.deployments.table import Deployment
from carl.runtime.operation import Context, Use
from carl_core.errors import InputError, Refused
from carl_core.files import locked
from carl_core.steps import Step

__all__ = ["check_canary", "go_on", "standing", "uses_to_deploy"]

POLICY = "policy:auto"
STALE, OCCUPIED = "carl.evolve.stale", "carl.evolve.target_busy"
Record = Mapping[str, Any]


def check_canary(share: float | None) -> None:
    if share is not None and not 0 < share < 1:
        message = f"--canary is a share of the traffic, above 0 and below 1, and not {share:g}."
        raise InputError("carl.usage.invalid", message, "For a fifth, give --canary 0.2.")


def uses_to_deploy(context: Context, kind: str, file: Path | None) -> Iterator[Use]:
    if kind == "task" and file and autonomy.level() == "auto":
        yield Use("write", file)


def one_at_a_time(evolution: Evolution) -> AbstractContextManager[None]:
    """Two evolutions may be of one target."""
    return locked(evolution.path.parent)


def go_on(context: Context, evolution: Evolution, canary: float | None) -> None:
    """Finishes what was approved. Under `auto`, the policy approves. The caller holds it."""
    with one_at_a_time(evolution):
        if finish(context, evolution) or autonomy.level() != "auto":
            return
        try:
            deploy(context, evolution, POLICY, canary)
        except Refused as refusal:
            if refusal.code not in (STALE, OCCUPIED):
                raise
            # The search itself has succeeded, and its result must still be shown.
            context.warn_of(refusal)


def deployment_of(evolution: Evolution) -> Deployment | None:
    with transaction() as db:
        return table.get(db, evolution.id)


def finish(context: Context, evolution: Evolution) -> bool:
    """Whether there was something that a kill had cut short."""
    it, record = deployment_of(evolution), evolution.read()
    if not it or (it.status != "pending" and record["state"] == "completed"):
        return False
    if it.status == "pending":
        _carry_out(context, evolution, it)
    undoing.close(evolution, "deployed")
    return True


def deploy(context: Context, evolution: Evolution, approver: str, share: float | None) -> None:
    record, known = evolution.read(), deployment_of(evolution)
    _require_waiting(record, known, share)
    if _in_effect(context, record) != record["current"]:
        raise _stale(evolution, record, known)
    _require_target_free(record)
    if record["file"]:
        # Whatever could keep the file from being rewritten is found before anything is signed.
        if not share:
            context.require(Use("write", Path(record["file"])))
        configs.with_prompt(Path(record["file"]), record["winner"])
    _carry_out(context, evolution, _approved(context, record, approver, share))
    undoing.close(evolution, "deployed")


def _require_waiting(record: Record, known: Deployment | None, share: float | None) -> None:
    id, gate = record["run_id"], record["gate"] or {}
    hint = f"See `carl evolve show {id}`."
    is_better = gate.get("verdict") == "better" and gate.get("passed") is True
    if record["state"] in ("awaiting_approval", "completed") and not (
        is_better and record["winner"]
    ):
        message = f"Evolution {id} found no prompt that is shown to be better."
        raise Refused("carl.evolve.not_better", f"{message} Only such a one can be deployed.", hint)
    if known and known.status == "canary":
        if share:
            message = f"Evolution {id} is a canary already, and its share is fixed."
            raise InputError("carl.evolve.closed", message, "To promote it, leave out --canary.")
    elif known or record["state"] != "awaiting_approval":
        raise undoing.not_waiting(record, known)


def _in_effect(context: Context, record: Record) -> str | None:
    if record["file"]:
        return configs.prompt_in(Path(record["file"]))
    return _listed(context, record).get("text")


def _listed(context: Context, record: Record) -> dict[str, str]:
    """Of the agent's prompt or skill. Empty if it is gone."""
    from carl.evolution.targets.agent import opening

    there = opening.listed(replace(context, cwd=Path(record["project"])))
    return next((each for each in there if each["key"] == record["target"]), {})


def _stale(evolution: Evolution, record: Record, known: Deployment | None) -> Refused:
    if not known:
        undoing.close(evolution, "stale")
    ending = f"End its canary with `carl evolve rollback {evolution.id}`. " * bool(known)
    return Refused(
        STALE,
        f"{record['target']} has changed since evolution {evolution.id} was compared with it.",
        f"{ending}`carl evolve run` starts from the text as it is now.",
    )


def _require_target_free(record: Record) -> None:
    with transaction() as db:
        busy = table.of_target(db, Path(record["project"]), record["target"], ["pending", "canary"])
    if other := next((it for it in busy if it.evolution != record["run_id"]), None):
        what = "a canary" if other.status == "canary" else "a deployment that was cut short"
        raise Refused(
            OCCUPIED,
            f"{other.target} has {what}, of evolution {other.evolution}.",
            f"First run `carl evolve approve {other.evolution}`, or `rollback`.",
        )


def _approved(context: Context, record: Record, approver: str, share: float | None) -> Deployment:
    policy = store.in_force()
    about = "" if record["file"] else _listed(context, record).get("about", "")
    with Shelf(context).catalogue() as rows:
        it = table.get(rows.db, record["run_id"])
        # Its test may have withdrawn it a moment ago.
        _require_waiting(record, it, share)
        promoted = canaries.counts(it) if it else None
        earlier = table.of_target(rows.db, Path(record["project"]), record["target"])
        it = it or Deployment(
            evolution=record["run_id"],
            project=record["project"],
            target=record["target"],
            kind=record["kind"],
            text=record["winner"],
            before=record["current"],
            file=record["file"],
            model=record["described"].get("model") if record["file"] else None,
            name=shelving.free_name(rows, record, earlier),
            nonce=secrets.token_hex(8),
            about=about,
        )
        it.status, it.share, it.approved_by = "pending", share, approver
        it.level = autonomy.level_of(policy)
        shelving.plan(rows, it)
        told = {
            "comparison": outcome_of(record["gate"]),
            "approved_by": approver,
            "autonomy": it.level,
            "policy": policy.sha256,
            "proposed_by": record["started_by"]["label"],
            "canary": promoted,
        }
        it.block = blocks.step_of(context.chain, blocks.DEPLOY, it, **told).to_dict()
        table.save(rows.db, it)
    return it


def _carry_out(context: Context, evolution: Evolution, it: Deployment) -> None:
    record, shelf = evolution.read(), Shelf(context)
    if record["state"] == "awaiting_approval":
        evolution.move("deploying")
    if it.file and not it.share:
        context.require(Use("write", Path(it.file)))
    if _in_effect(context, record) not in (it.before, it.text):
        undoing.undo(context, evolution, it, "the text was changed before it was in effect")
        raise _stale(evolution, record, None)
    blocks.sign(context.chain, Step.from_dict(it.block))
    if it.file and not it.share:
        configs.deploy(Path(it.file), it.text, evolution.path)
    shelving.add(shelf, it, record)
    with shelf.catalogue() as rows:
        for old in table.of_target(rows.db, Path(it.project), it.target, ["live"]):
            # Beside a canary it stays, unless the config has been edited since.
            if not it.share or old.artifact != it.replaced:
                table.save(rows.db, replace(old, status="superseded"))
        if not it.share:
            shelving.retire_canary(rows, it, "promoted", it.artifact)
        it.status, it.time = "canary" if it.share else "live", time.time()
        table.save(rows.db, it)
    warn_of_limits(shelf, it)
