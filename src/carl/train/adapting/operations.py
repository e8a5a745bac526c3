"""`carl adapt`."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from carl.data.columns import parse_columns
from carl.data.sources import locate, reading
from carl.evals.profiles import measured_coherence
from carl.runtime import registry, uses
from carl.runtime.operation import About, ColumnNames, Context, Device, Event, Use, operation
from carl.runtime.settings import setting
from carl.train.adapting.deciding import RULES
from carl.train.adapting.materials import Origin, prepare
from carl.train.needs import plan_uses
from carl_core.errors import InputError


def _origin(context: Context, reference: str) -> Origin:
    return Origin.of(registry.find(context.cwd, reference, context.warn_of, trained=True), context)


def _check(given: Mapping[str, Any]) -> None:
    counts = ("batch_size", "max_steps", "max_new_tokens")
    faults = {
        "--data is missing.": (given["data"] is None, "Give the prompts with --data FILE."),
        "The thresholds must be in order, from 0 to 1.": (
            not 0 <= _liquid_from(given) <= given["crystalline_from"] <= 1,
            "Try --liquid-from 0.3 --crystalline-from 0.7.",
        ),
        "--learning-rate must be above 0.": (
            not 0 < given["learning_rate"] < math.inf,
            "Try --learning-rate 1e-4.",
        ),
        "--batch-size, --max-steps and --max-new-tokens must be at least 1.": (
            any(given[name] is not None and given[name] < 1 for name in counts),
            "Raise it, or leave it out.",
        ),
        f"There is no rule '{given['keep_if']}'.": (
            given["keep_if"] not in RULES,
            f"--keep-if takes {' or '.join(RULES)}.",
        ),
    }
    for message, (is_so, hint) in faults.items():
        if is_so:
            raise InputError("carl.usage.invalid", message, hint)


def _liquid_from(given: Mapping[str, Any]) -> float:
    chosen = given["liquid_from"]
    return float(min(0.3, given["crystalline_from"]) if chosen is None else chosen)


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    _check(given)
    yield uses.of_run(context, given["run"], trained=True)
    origin = _origin(context, given["run"])
    yield Use("read", origin.trained.path)
    files = (given[name] for name in ("data", "dev") if given[name] is not None)
    yield from reading(*(locate(file, context.cwd) for file in files))
    yield from plan_uses(origin.config(), context)
    yield from (Use("train"), Use("write"))


@operation(
    _effects,
    exit_code=lambda result: 3 if result["status"] in ("discarded", "gate_failed") else 0,
    stops_safely=True,
    coherence=measured_coherence,
)
def adapt(
    context: Context,
    run: Annotated[str, About("The run whose adapter is copied.", positional=True)],
    data: Annotated[
        str | None, About("The prompts, in order. Any answers are ignored.", metavar="PROMPTS")
    ] = None,
    dev: Annotated[
        str | None, About("Rows with answers, to decide by. By default, the run's.", metavar="DATA")
    ] = None,
    keep_if: Annotated[
        str, About("What the copy must be shown to be: better or no-worse.", metavar="RULE")
    ] = "better",
    crystalline_from: Annotated[
        float, About("The least Kuramoto R of a crystalline answer.", metavar="R")
    ] = 0.7,
    liquid_from: Annotated[
        float | None, About("The least of a liquid one; 0.3 by default.", metavar="R")
    ] = None,
    learning_rate: Annotated[float, About("The size of a step.", metavar="RATE")] = 1e-4,
    batch_size: Annotated[int, About("The most answers in one step.", metavar="N")] = 8,
    max_steps: Annotated[int, About("The most turns that are stepped at.", metavar="N")] = 8,
    max_new_tokens: Annotated[
        int | None, About("The longest answer. By default, the run's.", metavar="N")
    ] = None,
    columns: ColumnNames = None,
    device: Device = None,
) -> dict[str, Any]:
    """The original run is never changed. A copy that is kept becomes a run of its own."""
    liquid_from = _liquid_from(locals())
    assert data is not None
    context.emit(Event("activity", "Reading the data"))
    prepared = prepare(
        _origin(context, run),
        locate(data, context.cwd),
        None if columns is None else parse_columns(columns),
        None if dev is None else locate(dev, context.cwd),
        context,
    )
    from carl.engine.hardware import using_threads
    from carl.evals.judging import purse
    from carl.train.adapting.updating import Options, Updater

    limit = max_new_tokens or prepared.deciding.max_new_tokens
    options = Options(
        liquid_from, crystalline_from, learning_rate, batch_size, max_steps, limit, keep_if
    )
    with using_threads(prepared.plan.config.training.threads):
        result = Updater(prepared, options, setting("device", context.cwd, device), context).run()
    return result | purse.of_command(prepared.plan.config.eval.judge, context)
