"""`carl research sweep`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, get_args

from carl.research import instability
from carl.research.running import Runner, alone, resumed_by
from carl.research.spreading import AtOnce, Compute, Spread
from carl.research.sweeps import (
    adding,
    advising,
    creating,
    deciding,
    drift,
    locks,
    needs,
    report,
    syncing,
    validating,
)
from carl.research.sweeps.evidence import Evidence
from carl.research.sweeps.executing import Executor
from carl.research.sweeps.proposals import step_in_words
from carl.research.sweeps.schema import Decision, Policy
from carl.research.sweeps.store import PROMOTED, Store
from carl.research.sweeps.sweep import Sweep
from carl.runtime.operation import About, Context, Device, operation
from carl.runtime.settings import setting
from carl_core.errors import InputError

MOST_SEEDS = 100

SweepId = Annotated[str, About("The sweep's id.", flag="--sweep-id", metavar="ID")]
RowName = Annotated[str | None, About("One row, by its order or its delta.", metavar="ROW")]
Settings = Annotated[
    Sequence[str], About("A config key; may be repeated.", flag="--set", metavar="KEY=VALUE")
]


@contextmanager
def _changing(context: Context, reference: str) -> Iterator[Sweep]:
    """It is read once the lock is held."""
    store = Store.of(context)
    folder = store.find(reference)
    with store.changing():
        yield Sweep(store, folder)


def _one_of(kind: Any, given: str, flag: str) -> Any:
    if given not in get_args(kind):
        hint = f"Choose from {', '.join(get_args(kind))}."
        raise InputError("carl.usage.invalid", f"{flag} can't be '{given}'.", hint)
    return given


@operation(needs.to_create)
def create(
    context: Context,
    sweep_id: Annotated[str, About("A name for the new sweep.", flag="--sweep-id", metavar="ID")],
    config: Annotated[
        str | None, About("The anchor's config. By default, carl.yaml.", metavar="FILE")
    ] = None,
    anchor: Annotated[str | None, About("A finished run to hold fixed.", metavar="RUN")] = None,
    parent: Annotated[
        str | None, About("Start from this sweep's promoted row, or its anchor.", metavar="SWEEP")
    ] = None,
    settings: Settings = (),
    seeds: Annotated[int, About("How many seeds each row runs with.", metavar="N")] = 3,
    metric: Annotated[
        str | None, About("accuracy, log_loss or bits_per_character.", metavar="METRIC")
    ] = None,
    description: Annotated[str, About("What the sweep asks.", metavar="TEXT")] = "",
) -> dict[str, Any]:
    if not 1 <= seeds <= MOST_SEEDS:
        hint = "Three is usual; with one, no row can be kept or rejected."
        raise InputError("carl.usage.invalid", f"--seeds is from 1 to {MOST_SEEDS}.", hint)
    given = {"config": config, "anchor": anchor, "parent": parent, "settings": settings}
    store, origin = Store.of(context), needs.origin(context, given)
    with store.changing():
        return syncing.sync(creating.create(store, sweep_id, origin, seeds, metric, description))


@operation(needs.to_add)
def add(
    context: Context,
    sweep_id: SweepId,
    delta: Annotated[
        str, About("One of research/deltas.yaml, or a new name.", flag="--delta", metavar="NAME")
    ],
    settings: Settings = (),
    hypothesis: Annotated[str | None, About("What you expect, and why.", metavar="TEXT")] = None,
    description: Annotated[str | None, About("In place of the delta's.", metavar="TEXT")] = None,
    rationale: Annotated[str | None, About("In place of the delta's.", metavar="TEXT")] = None,
    execution_policy: Annotated[
        str,
        About("benchmark_full or screen_only.", metavar="POLICY"),
    ] = "benchmark_full",
    adequacy: Annotated[
        Sequence[str], About("To try before it is rejected; may be repeated.", metavar="KEY=VALUE")
    ] = (),
) -> dict[str, Any]:
    texts = {"hypothesis": hypothesis, "description": description, "rationale": rationale}
    policy = _one_of(Policy, execution_policy, "--execution-policy")
    with _changing(context, sweep_id) as sweep:
        order = adding.add(sweep, delta, settings, policy, adequacy, texts)
        rows = syncing.sync(sweep)["rows"]
    return {"sweep_id": sweep.id, **next(row for row in rows if row["order"] == order)}


@operation(needs.reads)
def list_rows(context: Context, sweep_id: SweepId) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = report.of_sweep(Evidence(needs.opened(context, sweep_id)))["rows"]
    return rows


@operation(needs.reads)
def next_step(context: Context, sweep_id: SweepId) -> dict[str, Any]:
    sweep = needs.opened(context, sweep_id)
    return advising.next_step(sweep, report.of_sweep(Evidence(sweep)))


@operation(
    needs.to_execute,
    exit_code=lambda result: int(any(each["failure"] for each in result["executed"])),
    stops_safely=True,
    preview=needs.execute_preview,
)
def execute(
    context: Context,
    sweep_id: SweepId,
    row: Annotated[
        str | None, About("Only this row, even if it failed; or `anchor`.", metavar="ROW")
    ] = None,
    rerun: Annotated[bool, About("With --row: start it anew, in new folders.")] = False,
    followup: Annotated[bool, About("Also the adequacy plans of rows that did worse.")] = False,
    device: Device = None,
    compute: Compute = None,
    at_once: AtOnce = None,
) -> dict[str, Any]:
    spread, sweep = Spread.of(context, locals()), needs.opened(context, sweep_id)
    arguments = {"sweep_id": sweep.id, "row": row, "rerun": rerun, "followup": followup}
    where = spread.flags if spread else []
    flags = [*(["--row", row] if row else []), *["--followup"] * followup, *where]
    with (
        alone(sweep.folder, f"sweep {sweep.id}"),
        resumed_by(f"`{sweep.command('execute', *flags)}`"),
    ):
        sweep, due = needs.work_due(context, arguments)
        executor = Executor(sweep, Runner(context, setting("device", context.cwd, device), spread))
        if due:
            executor.carry_out(due)
    with sweep.store.changing():
        found = syncing.sync(sweep)
    advice = advising.next_step(sweep, found)
    words = [advice["command"], *where * (advice["action"] in ("execute", "followup"))]
    return found | {"executed": executor.done, "next": " ".join(words)}


@operation(needs.to_decide)
def decide(
    context: Context,
    sweep_id: SweepId,
    row: RowName = None,
    decision: Annotated[
        str | None,
        About("With --row: keep, reject or defer.", metavar="DECISION"),
    ] = None,
    reason: Annotated[str | None, About("Why you overrule the proposal.", metavar="TEXT")] = None,
    finish: Annotated[bool, About("Then end the sweep, with no row promoted.")] = False,
) -> dict[str, Any]:
    if (decision and row is None) or (reason is not None and not decision):
        hint = "To overrule a row, pass --row, --decision and --reason."
        missing = "--decision needs --row." if decision else "--reason needs --decision."
        raise InputError("carl.usage.invalid", missing, hint)
    with _changing(context, sweep_id) as sweep:
        only = None if row is None else sweep.row(row)
        if only and decision:
            deciding.overrule(sweep, only, _one_of(Decision, decision, "--decision"), reason)
        else:
            deciding.accept(sweep, only)
        if finish:
            deciding.finish(sweep.again(), None)
        return syncing.sync(sweep)


@operation(needs.reads, exit_code=lambda result: 0 if result["valid"] else 3)
def validate(context: Context, sweep_id: SweepId) -> dict[str, Any]:
    store = Store.of(context)
    return validating.validate(store, store.find(sweep_id))


@operation(needs.writes)
def render(context: Context, sweep_id: SweepId) -> dict[str, Any]:
    sweep = needs.opened(context, sweep_id)
    locks.require_intact(sweep)
    if error := sweep.missing_runs():
        raise error
    with sweep.store.changing():
        return syncing.sync(sweep)


@operation(needs.to_promote)
def promote(
    context: Context,
    sweep_id: SweepId,
    row: RowName = None,
    into: Annotated[
        str | None, About("Also start this new sweep, with the row as its anchor.", metavar="ID")
    ] = None,
) -> dict[str, Any]:
    with _changing(context, sweep_id) as sweep:
        promoted = deciding.promotable(sweep, row)
        if into is not None:
            creating.require_free(sweep.store, into)
        drift.warn(sweep, drift.since_the_row(sweep, promoted), drift.UNTESTED)
        deciding.finish(sweep, promoted)
        found = syncing.sync(sweep)
        if into is not None:
            origin, seeds = creating.from_parent(sweep.again()), len(sweep.definition.seeds)
            syncing.sync(creating.create(sweep.store, into, origin, seeds, None, ""))
    return found | {"config": str(sweep.folder / PROMOTED), "child": into}


@operation(needs.reads)
def audit(context: Context, sweep_id: SweepId) -> list[dict[str, Any]]:
    sweep = needs.opened(context, sweep_id)
    owners = [("anchor", sweep.runs(None))]
    for row in sweep.rows:
        owners += [(row.label, sweep.runs(row))]
        owners += [
            (f"{row.label}, {step_in_words(it)}", sweep.runs(row, it)) for it in row.variants
        ]
    return instability.ranked(
        {"run_id": run.run_id, "name": name, "seed": seed, "status": run.status} | run.instability
        for name, runs in owners
        for seed, run in runs.items()
    )
