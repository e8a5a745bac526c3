"""`carl eval gate`."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.evals import comparing
from carl.evals.gating import deciding, entrants
from carl.evals.gating import summary as summaries
from carl.evals.gating.deciding import DEMANDS, NO_REGRESSION
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl_core.errors import CarlError, InputError, Refused
from carl_core.files import write_text
from carl_core.paths import real

STEP_SUMMARY = "GITHUB_STEP_SUMMARY"
OF_SCORING = ("data", "scorer", "columns", "pattern", "system_prompt", "max_new_tokens", "device")


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _check(given: Mapping[str, Any]) -> None:
    if given["require"] not in DEMANDS:
        raise _usage(f"--require can't be '{given['require']}'.", f"Give {', '.join(DEMANDS)}.")
    for flag, value in (("--min-gain", given["min_gain"]), ("--margin", given["margin"])):
        if not 0 <= (value or 0) < math.inf:
            raise _usage(f"{flag} must be 0 or more.", f"Five points is {flag} 0.05.")
    idle = [name for name in OF_SCORING if given[name] is not None and given["data"] is None]
    if idle:
        flag = f"--{idle[0].replace('_', '-')}"
        raise _usage(f"{flag} says how to score a model.", "Pass --data FILE too, or leave it out.")


def _path(context: Context, typed: str) -> Path:
    return real(context.cwd / Path(typed).expanduser())


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    _check(arguments)
    sides = [each for each in (arguments["baseline"], arguments["candidate"]) if each is not None]
    yield from entrants.needed(context, sides, of_models=arguments["data"] is not None)
    if step_summary := os.environ.get(STEP_SUMMARY):
        yield Use("write", _path(context, step_summary))
    if arguments["summary"]:
        yield Use("write", target := _path(context, arguments["summary"]))
        read = [_path(context, each) for each in [*sides, arguments["data"]] if each]
        if target in read or target.is_dir():
            what = "a folder" if target.is_dir() else "one of the gate's inputs"
            raise _usage(f"{target} is {what}.", "Give --summary a file such as gate.md.")


@operation(
    _effects,
    exit_code=lambda result: 0 if result["passed"] else Refused.exit_code,
    stops_safely=True,
)
def gate(
    context: Context,
    baseline: Annotated[
        str, About("A run, or a file of {id, score}. With --data, also a model.", positional=True)
    ] = "last",
    candidate: Annotated[
        str | None, About("The same. Without it, a run is held to its start.", positional=True)
    ] = None,
    require: Annotated[
        str, About("What must hold: no-regression, no-worse or better.", metavar="DEMAND")
    ] = NO_REGRESSION,
    margin: Annotated[float | None, About("How much worse is still no worse.")] = None,
    min_gain: Annotated[float | None, About("How much of a gain is better.")] = None,
    lower_is_better: Annotated[bool, About("The scores in the files are losses.")] = False,
    common: Annotated[bool, About("Rows that lost their score don't fail it.")] = False,
    summary: Annotated[str | None, About("Write the Markdown here.", metavar="FILE")] = None,
    markdown: Annotated[bool, About("Print Markdown at a terminal too.")] = False,
    data: Annotated[str | None, About("Score the models on these rows.", metavar="DATA")] = None,
    scorer: Annotated[str | None, About("As for `eval run`.", metavar="SCORER")] = None,
    columns: ColumnNames = None,
    pattern: Annotated[str | None, About("For the regex scorer.", metavar="REGEX")] = None,
    system_prompt: Annotated[str | None, About("By default, the run's.", metavar="TEXT")] = None,
    max_new_tokens: Annotated[int | None, About("The longest reply.", metavar="N")] = None,
    device: Device = None,
) -> dict[str, Any]:
    given = locals()
    if data is None:
        before, after = entrants.stored(baseline, candidate, context)
    else:
        settings = {name: given[name] for name in OF_SCORING}
        before, after = entrants.scored(baseline, candidate, settings, context)
    # A run that is held to its start keeps the bar that it was trained under.
    own = after.run.config()["eval"] if after.run and before.run == after.run else {}
    min_gain = own.get("min_gain", 0) if min_gain is None else min_gain
    found = comparing.compare(
        before.side,
        after.side,
        context,
        min_gain=min_gain,
        margin=own.get("margin") if margin is None else margin,
        lower_is_better=lower_is_better,
        common=True,
    )
    told = deciding.findings(found, before, after, demand=require, min_gain=min_gain, common=common)
    reasons = [each.message for each in told if require in each.fails]
    # Test rows give the verdict. An agent that read them would be steering by them.
    rows = summaries.worsened(before, after, higher_is_better=found["higher_is_better"])
    result: dict[str, Any] = found | {
        "passed": not reasons,
        "require": require,
        "reasons": reasons,
        "notes": [each.message for each in told if require not in each.fails],
        "findings": [
            {"code": each.code, "message": each.message, "fails": require in each.fails}
            for each in told
        ],
        "runs": [each.run and each.run.id for each in (before, after)],
        "worsened_rows": [] if context.tokens else rows,
    }
    result["headline"] = summaries.headline(result)
    result["markdown"] = summaries.write(result)
    return result | {"written": _deliver(result["markdown"], summary, context)}


def _deliver(text: str, summary: str | None, context: Context) -> list[str]:
    """The verdict stands whether or not its summary can be written."""
    written = []
    for typed, appends in ((summary, False), (os.environ.get(STEP_SUMMARY), True)):
        if not typed:
            continue
        path = _path(context, typed)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if appends:
                with path.open("a", encoding="utf-8") as file:
                    file.write(f"\n{text}")
            else:
                write_text(path, text)
        except OSError as error:
            message = f"The summary can't be written to {path}: {error.strerror}."
            context.warn_of(CarlError("carl.io.failed", message, "Check the path."))
        else:
            written.append(str(path))
    return written
