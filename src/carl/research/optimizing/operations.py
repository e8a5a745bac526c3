"""`carl optimize`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.research.optimizing import knobs
from carl.research.optimizing.writing import destination
from carl.research.running import Runner
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Device, Use, operation
from carl.runtime.settings import setting
from carl.train import preview
from carl.train.config import config_file, config_given
from carl.train.needs import plan_uses
from carl.train.operations import Settings
from carl.train.schema import Config
from carl_core.comparison import MIN_ROWS
from carl_core.errors import InputError

Arguments = Mapping[str, Any]


def _check(given: Arguments) -> None:
    minutes = given["max_minutes"]
    faults = [
        (given["rounds"] < MIN_ROWS, f"--rounds must be at least {MIN_ROWS}.", "--rounds 20"),
        (
            not 1 <= given["min_speedup"] < math.inf,
            "--min-speedup is a ratio, and must be at least 1.",
            "--min-speedup 1.05",
        ),
        (
            minutes is not None and not minutes > 0,
            "--max-minutes must be above 0.",
            "--max-minutes 30",
        ),
    ]
    for fault, message, example in faults:
        if fault:
            raise InputError("carl.usage.invalid", message, f"Try {example}.")


def _require_our_engine(config: Config) -> None:
    """Its steps in this process say nothing of another trainer's, or of several processes'."""
    training, what = config.training, "`carl optimize` times CARL's own engine in one process"
    compare = "To compare speeds, make a sweep: its table has each row's time."
    if training.backend != "native":
        message = f"{what}, and this config trains with {training.backend}."
        hint = f"Pass --set training.backend=native to optimize that instead. {compare}"
        raise InputError("carl.config.unsupported", message, hint)
    if (training.processes or 1) > 1:
        message = f"{what}, and this config trains in {training.processes}."
        hint = f"Pass --set training.processes=1 to optimize that instead. {compare}"
        raise InputError("carl.config.unsupported", message, hint)


def _effects(context: Context, given: Arguments) -> Iterator[Use]:
    _check(given)
    if file := config_file(context.cwd, given["config"]):
        yield Use("read", file)
    elif not given["settings"]:
        raise InputError(
            "carl.config.invalid",
            "There is no carl.yaml here to start from.",
            "Pass --config FILE, or get an example with `carl demo --copy-to FOLDER`.",
        )
    _asked(context, given)
    _require_our_engine(config := config_given(context.cwd, given))
    yield from plan_uses(config, context)
    # A dry run saves nothing, but its profile comes from real steps.
    yield Use("train")
    if not given["dry_run"]:
        yield from (Use("write"), Use("write", destination(file, context)))


def _preview(context: Context, given: Arguments, allowed: Callable[[Use], bool]) -> str:
    keys, minutes = ", ".join(knobs.parse_only(given["only"])), given["max_minutes"]
    lines = ["# Times a few steps, and saves nothing"]
    if not given["dry_run"]:
        lines = [f"# Times changes to {keys}", "# Trains the start, and each change that is faster"]
        lines += [f"# Stops after {minutes:g} minutes"] if minutes else []
    if not (file := config_file(context.cwd, given["config"])) or allowed(Use("read", file)):
        lines.append(preview.described(config_given(context.cwd, given), context, allowed))
    return "\n".join(lines)


@operation(_effects, stops_safely=True, preview=_preview)
def optimize(
    context: Context,
    config: Annotated[
        str | None, About("The config to start from. By default, carl.yaml.", metavar="FILE")
    ] = None,
    settings: Settings = (),
    only: Annotated[
        Sequence[str],
        About(f"Try just this: {', '.join(knobs.KNOBS)}. May be repeated.", metavar="KNOB[=VALUE]"),
    ] = (),
    min_speedup: Annotated[
        float, About("What a change must be shown to beat.", metavar="RATIO")
    ] = 1.05,
    rounds: Annotated[int, About("The most steps to time on each side.", metavar="N")] = 20,
    max_minutes: Annotated[
        float | None, About("Stop then, with what has been kept so far.", metavar="MINUTES")
    ] = None,
    fresh: Annotated[bool, About("Forget what these arguments measured before.")] = False,
    dry_run: Annotated[bool, About("Show the profile, and what would be tried.")] = False,
    device: Device = None,
) -> dict[str, Any]:
    """It trains once, and once more for each change that is faster. The same arguments resume it.

    What is kept goes in a new config, for `train`. Keeping nothing is a sound result.
    """
    given = dict(locals())
    start_config, asked = config_given(context.cwd, given), _asked(context, given)
    runner = Runner(context, setting("device", context.cwd, device))
    require_extra("train")
    from carl.evals.judging import purse
    from carl.research.optimizing.search import Search
    from carl.research.optimizing.start import Start
    from carl.research.optimizing.timing import Race

    search = Search(Race(Start.of(start_config, runner), rounds, min_speedup), asked, max_minutes)
    if dry_run:
        return search.outline()
    result = search.run(config_file(context.cwd, config), fresh=fresh)
    return result | purse.of_command(start_config.eval.judge, context)


def _asked(context: Context, given: Arguments) -> knobs.Asked:
    def typed(key: str, text: str) -> Any:
        value = knobs.value_of(config_given(context.cwd, given, (key, text, "--only")), key)
        if value in (None, "auto"):
            message = f"--only: {key}={text} is no value to try."
            raise InputError("carl.usage.invalid", message, "Give one, or just the name.")
        return value

    only = knobs.parse_only(given["only"])
    return {key: [typed(key, text) for text in texts] for key, texts in only.items()}
