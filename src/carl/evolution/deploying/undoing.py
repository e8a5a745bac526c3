"""Rolling back. The table changes last, so after a kill the same command finishes it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.evolution.deploying import configs, shelving
from carl.evolution.record import Evolution
from carl.runtime.database import transaction
from carl.runtime.deployments import blocks, table
from carl.runtime.deployments.table import Deployment
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError

NOTHING = "carl.evolve.not_deployed"


def close(evolution: Evolution, outcome: str, **fields: Any) -> None:
    state = evolution.read()["state"]
    if state != "completed":
        evolution.move("completed", outcome=outcome, **fields)


def not_waiting(record: Mapping[str, Any], known: Deployment | None) -> InputError:
    id = record["run_id"]
    now = known.status if known else record["outcome"] or record["state"]
    is_open = known and known.status in table.OPEN
    return InputError(
        "carl.evolve.closed",
        f"Evolution {id} is not waiting for approval: it is {now.replace('_', ' ')}.",
        f"`carl evolve rollback {id}` undoes it." if is_open else f"See `carl evolve show {id}`.",
    )


def newest(project: Path) -> Deployment:
    with transaction() as db:
        found = table.of_project(db, project, table.OPEN)
    if not found:
        message = "No evolved prompt is in effect in this project."
        raise InputError(NOTHING, message, "`carl evolve list` shows what there has been.")
    return max(found, key=lambda each: each.block["time"])


def on_top(id: str) -> Deployment:
    """An evolution's deployment, if no later one rests on it."""
    with transaction() as db:
        it = table.get(db, id)
        open_ones = table.of_target(db, Path(it.project), it.target, table.OPEN) if it else []
    if it and open_ones[:1] == [it]:
        return it
    if it and it.status in ("live", "superseded") and open_ones:
        later = open_ones[0].evolution
        message = f"Evolution {later} was deployed to {it.target} after {id}."
        raise InputError(NOTHING, message, f"First run `carl evolve rollback {later}`.")
    now = f"it is {it.status.replace('_', ' ')}" if it else "it was never deployed"
    raise InputError(NOTHING, f"Evolution {id} is not in effect: {now}.", "See `carl evolve list`.")


def undo(context: Context, evolution: Evolution, it: Deployment, why: str) -> str | None:
    """Returns what became of the config, if it had been rewritten."""
    blocks.sign(context.chain, blocks.step_of(context.chain, blocks.UNDO, it, why=why))
    config = _restore(context, evolution, it) if it.file and not it.share else None
    with shelving.Shelf(context).catalogue() as rows:
        shelving.take_back(rows, it)
        # Read again, since outcomes keep arriving.
        it = table.get(rows.db, it.evolution) or it
        table.save(rows.db, replace(it, status="rolled_back", why=why))
        for old in table.of_target(rows.db, Path(it.project), it.target, ["live", "superseded"]):
            # It goes with the library, where a text that was edited by hand may lie between them.
            holder = rows.holder(old.name)
            is_back = holder and holder.id == old.artifact
            table.save(rows.db, replace(old, status="live" if is_back else "superseded"))
    return config


def _restore(context: Context, evolution: Evolution, it: Deployment) -> str:
    """A config that can't be restored must not keep a bad prompt in service."""
    assert it.file
    done: str
    try:
        done = configs.restore(Path(it.file), it.text, it.before, evolution.path)
        message = f"The prompt in {it.file} has been edited since, so it is left as it is."
    except InputError as error:
        done, message = "unreadable", f"{it.file} is left as it is. {error.message}"
    if done not in ("restored", "unchanged"):
        hint = f"`carl evolve show {it.evolution}` has the text from before."
        context.warn_of(CarlError("carl.evolve.config_left", message, hint))
    return done
