"""What each sweep operation will read, write and train, for the gate to check first."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from carl.research import spreading
from carl.research.spreading import Spread
from carl.research.sweeps import (
    adding,
    checking,
    creating,
    deciding,
    isolation,
    locks,
    tasks,
)
from carl.research.sweeps.store import Store
from carl.research.sweeps.sweep import Sweep
from carl.runtime import registry, uses
from carl.runtime.operation import Context, Use
from carl.runtime.project import CONFIG_NAME
from carl.train.config import load_config, parse_set
from carl.train.keys import changes
from carl.train.needs import data_uses, plan_uses
from carl_core.errors import InputError

Arguments = Mapping[str, Any]


def opened(context: Context, reference: str) -> Sweep:
    store = Store.of(context)
    return Sweep(store, store.find(reference))


def reads(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield Use("read", Store.of(context).folder)


def writes(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from (*reads(context, arguments), Use("write", Store.of(context).folder))


def origin(context: Context, arguments: Arguments) -> creating.Origin:
    store = Store.of(context)
    if len(given := [f"--{it}" for it in ("config", "anchor", "parent") if arguments[it]]) > 1:
        message = f"{' and '.join(given)} each name an anchor."
        raise InputError("carl.usage.invalid", message, "Pass one of them.")
    if arguments["settings"] and (arguments["anchor"] or arguments["parent"]):
        message = f"--set can't change the anchor that {given[0]} names."
        raise InputError("carl.usage.invalid", message, "Try the change as a row, or use --config.")
    if arguments["anchor"]:
        run = registry.find(context.cwd, arguments["anchor"], context.warn_of, trained=True)
        return creating.from_run(run)
    if arguments["parent"]:
        return creating.from_parent(opened(context, arguments["parent"]))
    file = _config_file(context, arguments)
    if not arguments["config"] and not file.is_file():
        hint = "Pass --config FILE, --anchor RUN or --parent SWEEP."
        raise InputError("carl.usage.invalid", f"There is no {CONFIG_NAME} to start from.", hint)
    config = load_config(file, [*map(parse_set, arguments["settings"])], context.cwd)
    inside = file.resolve().is_relative_to(store.root)
    return creating.Origin(
        config, str(file.resolve().relative_to(store.root) if inside else file.name)
    )


def _config_file(context: Context, arguments: Arguments) -> Path:
    given = arguments["config"]
    return context.cwd / Path(given).expanduser() if given else Store.of(context).root / CONFIG_NAME


def to_create(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from writes(context, arguments)
    if arguments["anchor"]:
        yield uses.of_run(context, arguments["anchor"], trained=True)
    elif not arguments["parent"]:
        yield Use("read", _config_file(context, arguments))
    yield from plan_uses(origin(context, arguments).config, context)


def to_add(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from writes(context, arguments)
    sweep = opened(context, arguments["sweep_id"])
    sweep.refuse_if_finished()
    overrides = adding.delta_and_overrides(sweep, arguments["delta"], arguments["settings"])[2]
    if checking.bears_on_rows(overrides):
        yield from (*data_uses(sweep.config(None)), *data_uses(sweep.anchor.config(overrides)))


def work_due(context: Context, arguments: Arguments) -> tuple[Sweep, list[tasks.Task]]:
    sweep = opened(context, arguments["sweep_id"])
    sweep.refuse_if_finished()
    locks.require_intact(sweep)
    rerun, followup = arguments["rerun"], arguments["followup"]
    return sweep, tasks.due(sweep, arguments["row"], rerun=rerun, followup=followup)


def to_execute(context: Context, arguments: Arguments) -> Iterator[Use]:
    target = spreading.target_of(context, arguments)
    yield from writes(context, arguments)
    sweep, due = work_due(context, arguments)
    for task in [tasks.Task(None), *due] if due else []:
        yield from plan_uses(config := task.config(sweep, 0), context)
        yield from spreading.uses(config, target, context)
    yield from (Use("train"), Use("write")) if due else ()


def execute_preview(context: Context, arguments: Arguments, allowed: Callable[[Use], bool]) -> str:
    if not all(map(allowed, reads(context, arguments))):
        return ""
    sweep, due = work_due(context, arguments)
    held, spread = sweep.anchor.keys(sweep.config(None)), Spread.of(context, arguments)
    lines = [spread.outline] if spread else []
    for task in due:
        runs = len(task.seeds_due(sweep))
        size = "a short screen" if task.is_screen else f"{runs} run{'s' * (runs > 1)}"
        found = changes(held, sweep.anchor.keys(sweep.config(task.row, task.variant)))
        lines += [f"{task.label}: {size}", *(f"  {each}" for each in isolation.in_words(found))]
    return "\n".join(lines)


def to_decide(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from writes(context, arguments)
    if arguments["reason"] is not None:
        # Overruling the evidence is for a person.
        yield Use("govern")


def to_promote(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from writes(context, arguments)
    sweep = opened(context, arguments["sweep_id"])
    config = sweep.config(deciding.promotable(sweep, arguments["row"]))
    yield from data_uses(config)
    if arguments["into"] is not None:
        yield from plan_uses(config, context)
