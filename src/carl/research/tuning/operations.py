"""`carl research tune`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.agent.chatting import budget
from carl.llm import choosing
from carl.research import spreading
from carl.research.running import Runner
from carl.research.spreading import AtOnce, Compute, Spread
from carl.research.tuning import CONFIGS, asking
from carl.research.tuning.advisor import WARM_UP
from carl.research.tuning.start import Start
from carl.runtime.access.places import project_of
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Device, Use, by_budget, operation
from carl.runtime.settings import setting
from carl.train import preview
from carl.train.config import config_file, config_given
from carl.train.needs import plan_uses
from carl.train.operations import Settings
from carl_core.errors import CarlError, InputError

Arguments = Mapping[str, Any]


def _effects(context: Context, given: Arguments) -> Iterator[Use]:
    if given["trials"] < 1:
        raise InputError("carl.usage.invalid", "--trials must be at least 1.", "Try --trials 20.")
    if given["seeds"] < 2:
        message = "--seeds must be at least 2, since one seed can't show how much seeds vary."
        raise InputError("carl.usage.invalid", message, "Try --seeds 3.")
    if given["max_minutes"] is not None and not given["max_minutes"] > 0:
        message = "--max-minutes must be above 0."
        raise InputError("carl.usage.invalid", message, "Try --max-minutes 60.")
    target = spreading.target_of(context, given)
    asked, file = asking.parse(given["search"]), config_file(context.cwd, given["config"])
    if not file and not given["settings"]:
        raise InputError(
            "carl.config.invalid",
            "There is no carl.yaml here to start from.",
            "Pass --config FILE, or get an example with `carl demo --copy-to FOLDER`.",
        )
    if file:
        yield Use("read", file)
    choices = [[(it.key, value, it.flag)] for it in asked if it.names_files for value in it.given]
    for choice_made in [[], *choices]:
        yield from plan_uses(config := config_given(context.cwd, given, *choice_made), context)
        to_train = [*spreading.uses(config, target, context)]
        yield from () if given["dry_run"] else to_train
    if given["dry_run"]:
        return
    yield from (Use("train"), Use("write"), Use("write", project_of(context) / CONFIGS))
    if choice := _advisor(context, given):
        yield from choosing.uses(choice)


def _preview(context: Context, given: Arguments, allowed: Callable[[Use], bool]) -> str:
    searched = ", ".join(given["search"]) or "the usual keys of its method"
    lines = [
        f"# Up to {given['trials'] + 1 + 2 * given['seeds']} trainings: the starting config, "
        f"{given['trials']} trials, and {given['seeds']} seeds each of the start and the winner",
        f"# Searches {' '.join(searched.split())}",
    ]
    if spread := Spread.of(context, given):
        lines.append(f"# {spread.outline}")
    if not (file := config_file(context.cwd, given["config"])) or allowed(Use("read", file)):
        lines.append(preview.described(config_given(context.cwd, given), context, allowed))
    return "\n".join(lines)


@operation(_effects, stops_safely=True, preview=_preview, chat_cap=by_budget)
def tune(
    context: Context,
    config: Annotated[
        str | None, About("The config to start from. By default, carl.yaml.", metavar="FILE")
    ] = None,
    settings: Settings = (),
    search: Annotated[
        Sequence[str],
        About(
            "LOW:HIGH, LOW:HIGH:log or A,B,C; may be repeated. By default, the learning rate and "
            "a few more.",
            metavar="KEY=VALUES",
        ),
    ] = (),
    trials: Annotated[int, About("How many in all. Raise it to go on.", metavar="N")] = 20,
    seeds: Annotated[int, About("How many fresh seeds confirm the winner.", metavar="N")] = 3,
    seed: Annotated[int, About("Of the search. Another starts a new one.", metavar="N")] = 0,
    metric: Annotated[
        str | None,
        About(
            "accuracy, log_loss or bits_per_character. By default, the config's scorer.",
            metavar="METRIC",
        ),
    ] = None,
    provider: Annotated[
        str | None, About("Whose chat model helps, or none.", metavar="PROVIDER")
    ] = None,
    model: Annotated[
        str | None, About("The chat model, not the one that is trained.", metavar="MODEL")
    ] = None,
    max_budget_usd: Annotated[
        str | None, About("The most that it may cost, over the whole search.", metavar="DOLLARS")
    ] = None,
    dry_run: Annotated[bool, About("Show what would be searched. Train nothing.")] = False,
    device: Device = None,
    compute: Compute = None,
    at_once: AtOnce = None,
    max_minutes: Annotated[
        float | None, About("Begin no trial after this long; then confirm.", metavar="MINUTES")
    ] = None,
) -> dict[str, Any]:
    """It takes as long as `trials` trainings, and more. The same arguments resume it."""
    given = dict(locals())
    choice = _advisor(context, given)
    cap = budget(context, max_budget_usd)
    spread = Spread.of(context, given)
    # A dry run sends nothing, and has no leave to.
    runner = Runner(context, setting("device", context.cwd, device), None if dry_run else spread)
    start = Start.of(config_given(context.cwd, given), asking.parse(search), metric, seed, runner)
    require_extra("research")
    from carl.research.tuning.tuner import Tuner

    if not choice and (model or provider not in (None, "none")):
        why = "An agent's search has none" if context.principal.is_agent else None
        why = why or ("--provider is none" if provider == "none" else None)
        why = why or f"Its first turn would be trial {WARM_UP + 1}"
        context.warn_of(CarlError("carl.tune.no_model", f"No chat model is asked. {why}."))
    tuner = Tuner(start, trials, choice)
    result = tuner.outline() if dry_run else tuner.run(seeds, cap, max_minutes or math.inf)
    where = spread and {"address": spread.target.address, "at_once": spread.at_once}
    return result | {"compute": where}


def _advisor(context: Context, given: Arguments) -> choosing.Choice | None:
    """None for an agent, whose calls would escape its session's cap."""
    provider, model = given["provider"], given["model"]
    if provider == "none" or context.principal.is_agent:
        return None
    if given["trials"] <= WARM_UP and not (provider or model):
        return None
    if not (choice := choosing.choose(context, provider, model)) and model:
        raise InputError(
            "carl.llm.no_provider",
            "--model names a chat model, and no provider is set up.",
            "Pass --provider too. The model that is trained is --set model.base=MODEL.",
        )
    return choice if given["trials"] > WARM_UP else None
