"""A new sweep: its anchor's config frozen, and its test rows and scorer locked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carl.evals.exam import rows_hash
from carl.research import commented, facts, freezing
from carl.research.anchor import Anchor
from carl.research.facts import Facts, Source
from carl.research.running import Runner
from carl.research.sweeps import drift, locks
from carl.research.sweeps.schema import Definition
from carl.research.sweeps.store import DEFINITION, QUEUE, TEST_ROWS, Store
from carl.research.sweeps.sweep import Sweep
from carl.runtime.operation import Event
from carl.runtime.runs import Run, now
from carl.runtime.sentinels import draws
from carl.train.config import portable
from carl.train.plan import Plan
from carl.train.schema import Config
from carl_core.comparison import MIN_ROWS
from carl_core.errors import CarlError, InputError

FEW_ROWS = 100
DEFINITION_HEAD = """\
# The anchor and the test rows are fixed, and their hashes are checked. The description is yours
# to edit, and more seeds may be added. Paths start at the folder that holds research/.
"""
QUEUE_HEAD = """\
# One change in each row. Edit freely: your comments are kept, and isolation is checked again.
# Scores are not kept here; matrix.md shows them.
format: 1
rows: []
"""


@dataclass(frozen=True)
class Origin:
    config: Config
    source: str
    run: Run | None = None
    parent: Sweep | None = None


def from_run(run: Run) -> Origin:
    record = run.read()
    if record["status"] not in facts.SCORED or not record["gate"]:
        raise InputError(
            "carl.sweep.bad_anchor",
            f"Run {run.id} is {record['status']} and has no held-out result of its own training.",
            "Choose a finished training run, or make the sweep with --config.",
        )
    return Origin(freezing.thawed(run), f"run {run.id}", run=run)


def from_parent(parent: Sweep) -> Origin:
    locks.require_intact(parent)
    order = parent.definition.finished and parent.definition.finished.promoted_row
    row = parent.row(order) if order else None
    source = f"row {row.label} of sweep {parent.id}" if row else f"the anchor of sweep {parent.id}"
    return Origin(parent.config(row), source, parent=parent)


def require_free(store: Store, sweep_id: str) -> Path:
    folder = store.folder_of(sweep_id)
    # Some file systems ignore case.
    is_taken = sweep_id.casefold() in map(str.casefold, store.ids())
    if is_taken or {each.name for each in folder.glob("*")} - {TEST_ROWS}:
        message = f"There is already a sweep {sweep_id}, in {folder}."
        raise InputError("carl.sweep.exists", message, "Choose another --sweep-id.")
    return folder


def create(
    store: Store, sweep_id: str, origin: Origin, seeds: int, metric: str | None, description: str
) -> Sweep:
    """Call it within `Store.changing`."""
    folder, runner = require_free(store, sweep_id), Runner(store.context, "auto")
    store.index()
    first = runner.plan(origin.config)
    frozen = freezing.freeze(origin.config, first, metric, store.root)
    if frozen.get("eval", {}).get("scorer") != portable(
        first.config.eval.scorer, store.root, store.root, "scorer"
    ):
        # Another scorer may be unable to score some of the rows.
        first = runner.plan(Anchor(frozen, store.root, 0, origin.source).config())
    _count_test_rows(store, first)
    _record_the_draw(store, sweep_id, first)
    frozen["data"] |= _locked(first, folder / TEST_ROWS, store.root)
    frozen["data"].pop("eval_fraction", None)
    ids = "".join(f"{each}\n" for each in sorted(row.id for row in first.sets["test"].rows))
    store.write(folder / TEST_ROWS, f"# The ids of the test rows that this sweep locked.\n{ids}")
    try:
        plan = runner.plan(Anchor(frozen, store.root, 0, origin.source).config())
        data = facts.sources_now(plan.config, store.context, store.root)
        run = _first_seed(store, origin, plan, data)
        definition = _definition(store, sweep_id, origin, frozen, plan, run, seeds, data)
        values = definition.model_dump(mode="json", exclude={"finished"})
        text = commented.dumped(values | {"description": description})
    except BaseException:
        (folder / TEST_ROWS).unlink()
        folder.rmdir()
        raise
    store.start_catalogue()
    store.write(folder / QUEUE, QUEUE_HEAD)
    store.write(folder / DEFINITION, DEFINITION_HEAD + text)
    sweep = Sweep(store, folder)
    sweep.export([run] if run else [])
    for warning in plan.warnings:
        store.context.emit(Event("warning", warning["message"], {"code": warning["code"]}))
    drift.warn_of_the_anchor(sweep.again())
    return sweep


def _count_test_rows(store: Store, plan: Plan) -> None:
    count = len(plan.sets["test"].rows)
    hint = "Name more in data.eval, or raise data.eval_fraction."
    if count < MIN_ROWS:
        message = f"With {count} test rows, no change could be told from another."
        raise InputError("carl.data.too_few_rows", message, hint)
    if count < FEW_ROWS:
        message = f"With {count} test rows, only a large change will show."
        store.context.warn_of(CarlError("carl.sweep.few_rows", message, hint))


def _record_the_draw(store: Store, sweep_id: str, plan: Plan) -> None:
    """Its runs will only name a list of ids, so this is how the sentinels know that it is fair."""
    data, described = plan.config.data, plan.describe_data()
    drops = (drop.reason for drop in plan.sets["test"].dropped)
    kept = ("path", "sha256", "rows_hash", "ids")
    with store.context.chain.step(draws.LOCK, {"sweep_id": sweep_id}) as step:
        step.output = {
            "eval": data.eval,
            "eval_fraction": None if data.eval else data.eval_fraction,
            **{
                name: {key: value for key, value in described[name].items() if key in kept}
                for name in ("test", "train")
            },
            "overlap": sum(reason.endswith("in the training data") for reason in drops),
            "scorer": plan.config.eval.scorer,
        }


def _locked(plan: Plan, ids: Path, root: Path) -> dict[str, Any]:
    """So that no row's data, columns or system prompt can move the test rows."""
    test = plan.sets["test"]
    keys = {"eval": test.source, "eval_ids": str(ids)}
    return dict(portable(keys, root, root), eval_columns={"system": None} | test.columns)


def _first_seed(store: Store, origin: Origin, plan: Plan, data: dict[str, Source]) -> Facts | None:
    if not origin.run:
        return None
    run = facts.facts_of(origin.run, store.root)
    evaluation = portable(plan.config.eval.model_dump(mode="json"), store.root, store.root)
    same_file = {name for name, it in run.data.items() if it.sha256 == data.get(name, it).sha256}
    # The run has no record of the columns that the user's own scorer was given.
    is_known = "test" in same_file or not data["test"].columns_hash
    exam = (evaluation, rows_hash(plan.sets["test"]))
    if is_known and (run.evaluation, run.data["test"].rows_hash) == exam:
        run.anchor_data = run.data | {name: data[name] for name in same_file & data.keys()}
        return run
    message = f"Run {run.run_id} had another scorer or other test rows than this sweep locks."
    hint = "Its config is the anchor, and is trained again."
    store.context.warn_of(CarlError("carl.sweep.anchor_retrained", message, hint))
    return None


def _definition(
    store: Store,
    sweep_id: str,
    origin: Origin,
    frozen: dict[str, Any],
    plan: Plan,
    run: Facts | None,
    seeds: int,
    data: dict[str, Source],
) -> Definition:
    root, test = store.root, plan.sets["test"]
    # A promoted row won partly by the luck of its seeds, so its child has others.
    first = max(origin.parent.definition.seeds) + 1 if origin.parent else plan.config.training.seed
    source = f"the config of {origin.source}" if origin.run and not run else origin.source
    scorer = portable(plan.config.eval.scorer, root, root, "scorer")
    return Definition.model_validate(
        {
            "sweep_id": sweep_id,
            "parent": origin.parent and origin.parent.id,
            "created_at": now(),
            "primary_metric": freezing.metric_of(scorer),
            "seeds": [*range(first, first + seeds)],
            "anchor": {
                "run_id": run and run.run_id,
                "source": source,
                "config_hash": locks.anchor_hash(frozen, source),
                "config": frozen,
                "data": run.anchor_data if run else data,
            },
            "control_baseline": {
                "model": frozen["model"]["base"],
                "start_adapter": frozen["model"].get("start_adapter"),
            },
            "locked_eval": {
                "rows": len(test.rows),
                "test_set": rows_hash(test),
                "scorer": scorer,
                "scorer_hash": locks.scorer_hash(plan.config, root),
                "columns_hash": data["test"].columns_hash,
            },
        }
    )
