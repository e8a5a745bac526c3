"""`carl run list`, `show` and `wait`; `carl trace list` and `show`."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, get_args

from carl.runtime import registry, trace, uses
from carl.runtime.access.places import Places
from carl.runtime.operation import About, Context, Use, operation
from carl.runtime.runs import Run
from carl_core.errors import InputError
from carl_core.steps import Outcome

POLL_SECONDS = 0.2
RunId = Annotated[str, About("A run's id, a unique prefix of it, or `last`.", positional=True)]
LiveRunId = Annotated[
    str | None, About("A run. By default the one that is running, or the last.", positional=True)
]


def _or_live(context: Context, given: str | None) -> str:
    if given is not None:
        return given
    runs = registry.newest_first(
        registry.known_runs(context.cwd, everywhere=False), context.warn_of
    )
    live = [str(each["run_id"]) for each in runs if each["status"] == "running"]
    live = live or [str(each["run_id"]) for each in runs if each["status"] == "untended"]
    if len(live) > 1:
        raise InputError("carl.run.ambiguous", f"{', '.join(live)} are running.", "Name one.")
    return live[0] if live else "last"


def live_run(context: Context, given: str | None, *, quiet: bool = False) -> Run:
    on_damage = (lambda damage: None) if quiet else context.warn_of
    return registry.find(context.cwd, _or_live(context, given), on_damage)


def reads_run(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield uses.of_run(context, _or_live(context, arguments["run"]))


@operation({"read"})
def list_runs(
    context: Context,
    everywhere: Annotated[bool, About("Include other projects' runs.", flag="--all")] = False,
) -> list[dict[str, Any]]:
    runs = registry.known_runs(context.cwd, everywhere=everywhere)
    if bound_to := context.principal.project:
        places = Places(bound_to)
        runs = [run for run in runs if places.of(run.path) == "protected"]
    return registry.newest_first(runs, context.warn_of)


@operation(reads_run)
def show_run(context: Context, run: RunId) -> dict[str, Any]:
    return registry.find(context.cwd, run, context.warn_of).read()


def _how_it_ended(run: dict[str, Any]) -> int:
    return {"completed": 0, "running": 0, "gate_failed": 3}.get(run["status"], 1)


@operation(reads_run, exit_code=_how_it_ended, stops_safely=True)
def wait_for_run(
    context: Context,
    run: LiveRunId = None,
    timeout: Annotated[
        float | None, About("Return after this long, and leave it running.", metavar="SECONDS")
    ] = None,
) -> dict[str, Any]:
    if timeout is not None and not timeout >= 0:
        raise InputError("carl.usage.invalid", "--timeout can't be negative.", "Try --timeout 60.")
    found, began, offset = live_run(context, run), time.monotonic(), 0
    if (record := found.read())["status"] != "running":
        return record
    while True:
        record = found.read()
        events, offset = found.events(offset)
        for event in events:
            context.emit(replace(event, data=event.data | {"watching": found.id}))
        overdue = timeout is not None and time.monotonic() - began >= timeout
        if record["status"] != "running" or overdue:
            return record
        context.poll()
        time.sleep(POLL_SECONDS)


@operation({"read"}, looks_at_record=True)
def list_steps(
    context: Context,
    chain: Annotated[
        str | None, About("Only this session's, or this agent's latest.", metavar="ID")
    ] = None,
    actor: Annotated[str | None, About("agent, person or a name.", metavar="WHO")] = None,
    action: Annotated[str | None, About("Such as train or 'data.*'.", metavar="OP")] = None,
    outcome: Annotated[
        str | None, About(f"Only one of: {', '.join(get_args(Outcome))}.", metavar="WORD")
    ] = None,
    limit: Annotated[int, About("How many of the latest.", metavar="N")] = 20,
) -> list[dict[str, Any]]:
    if outcome not in (None, *get_args(Outcome)):
        hint = f"Choose from {', '.join(get_args(Outcome))}."
        raise InputError("carl.usage.invalid", f"There is no outcome '{outcome}'.", hint)
    if not 0 < limit < 2**31:
        raise InputError("carl.usage.invalid", "--limit must be at least 1.", "Try --limit 50.")
    chain = context.principal.session or (chain and trace.find_chain(chain))
    found = trace.steps(limit, trace.patterns(actor, action), chain=chain, outcome=outcome)
    return [step.to_dict() for step in found]


@operation({"read"}, looks_at_record=True)
def show_step(
    context: Context,
    step: Annotated[str, About("Its id, a unique prefix, or `last`.", positional=True)] = "last",
) -> dict[str, Any]:
    found = trace.find(step, context.principal.session)
    within = trace.steps(parent=found.id, chain=context.principal.session)
    return found.to_dict() | {"within": [each.to_dict() for each in within]}
