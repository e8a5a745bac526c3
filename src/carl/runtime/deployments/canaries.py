"""Who gets a canary's text, and withdrawing one that does worse."""

import time
from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from carl.runtime import gate, recording
from carl.runtime.database import transaction
from carl.runtime.deployments import blocks, table
from carl.runtime.deployments.table import Deployment
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from carl_core.hashing import hash_value
from carl_core.steps import Step

ACTOR = "policy:canary"
MOST_UNRATED = 100_000


def _is_new(canary: Deployment, unit: str) -> bool:
    return int(hash_value([canary.nonce, unit])[:12], 16) < (canary.share or 0) * 16**12


def enter(db: Connection, canary: Deployment, unit: str) -> bool:
    """Whether the unit gets the new text. Only one that has entered can have an outcome."""
    added = db.execute(
        "INSERT OR IGNORE INTO canary_units VALUES (?, ?, NULL)", (unit, canary.evolution)
    )
    if added.rowcount and added.lastrowid:
        oldest = added.lastrowid - MOST_UNRATED
        db.execute("DELETE FROM canary_units WHERE rowid = ? AND score IS NULL", (oldest,))
    return _is_new(canary, unit)


def observe(context: Context, project: Path | None, unit: str, score: float) -> None:
    """Only a unit's first outcome counts: its later ones are not independent of that.

    With no project, it is for the canaries of any. Never call it inside a transaction.
    """
    waiting = "SELECT evolution FROM canary_units WHERE unit = ? AND score IS NULL"
    withdrawn = []
    with transaction() as db:
        for canary in table.select(db, f"status = 'canary' AND evolution IN ({waiting})", unit):
            if project and canary.project != str(project):
                continue
            canary.trial.add(score, is_new=_is_new(canary, unit))
            rating = "UPDATE canary_units SET score = ? WHERE unit = ? AND evolution = ?"
            db.execute(rating, (score, unit, canary.evolution))
            if canary.trial.is_worse:
                withdrawn.append((canary, _withdraw(context, db, canary)))
            table.save(db, canary)
    for canary, step in withdrawn:
        message = f"The canary of {canary.target} is withdrawn: {canary.why}."
        hint = (
            f"All traffic has the earlier prompt again. See `carl evolve show {canary.evolution}`."
        )
        context.warn_of(CarlError("carl.evolve.withdrawn", message, hint))
        blocks.sign(context.chain, step)
        _leave_word(context, canary, f"{message} All traffic has the earlier prompt again.")


def _leave_word(context: Context, canary: Deployment, why: str) -> None:
    """Nobody may be watching the server or the heartbeat that saw it."""
    note = {"text": f"/evolve show {canary.evolution}", "why": why, "since": time.time()}
    try:
        gate.run("queue.hold", note, Context(Path(canary.project), tokens=()))
    except CarlError as error:
        context.warn_of(CarlError(error.code, f"No note tells of it. {error.message}", error.hint))


def _withdraw(context: Context, db: Connection, canary: Deployment) -> Step:
    """In one transaction with the outcome, so that no kill leaves a bad text or a part undone."""
    new, old = canary.trial.new, canary.trial.old
    canary.status = "withdrawn"
    canary.why = f"it scored {new.mean:.2f} over {new.n}, against {old.mean:.2f} over {old.n}"
    chain = replace(context.chain, actor=ACTOR)
    step = blocks.step_of(chain, blocks.WITHDRAW, canary, **counts(canary))
    recording.owe(db, step)
    # The library is a layer above this one, so its move is written here.
    db.execute(
        "INSERT INTO artifact_moves SELECT id, ?, state, 'retired', 'withdrawn', ?, ?"
        " FROM artifacts WHERE id = ?",
        (step.time, ACTOR, step.id, canary.artifact),
    )
    retiring = "UPDATE artifacts SET state = 'retired', moved = ?, pinned = 0 WHERE id = ?"
    db.execute(retiring, (step.time, canary.artifact))
    return step


def counts(it: Deployment) -> dict[str, Any]:
    arms = {"canary": it.trial.new, "control": it.trial.old}
    return {
        "arms": {name: {"n": arm.n, "mean": arm.mean} for name, arm in arms.items()},
        "evidence": it.trial.evidence,
    }
