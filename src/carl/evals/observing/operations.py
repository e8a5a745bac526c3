"""`carl observe`."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from carl.evals.observing import diagnosing, following, sources
from carl.evals.observing.picture import picture
from carl.llm import choosing
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.operation import About, Context, Use, by_budget, operation
from carl.runtime.settings import setting
from carl_core.errors import InputError


def _check(given: Mapping[str, Any]) -> None:
    timeout, best = given["timeout"], given["best_reward"]
    if timeout is not None and not (given["follow"] and 0 <= timeout < math.inf):
        raise _invalid("--timeout is how many seconds to follow for.", "Try --follow --timeout 60.")
    if best is not None and not math.isfinite(best):
        raise _invalid("--best-reward must be a finite number.", "Try --best-reward 1.")
    if not given["diagnose"] and (given["provider"] or given["model"]):
        raise _invalid("--provider and --model choose who reads for --diagnose.", "Add --diagnose.")


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    _check(given)
    yield sources.first_use(context, given["source"])
    if given["diagnose"] and (
        choice := choosing.choose(context, given["provider"], given["model"])
    ):
        yield from choosing.uses(choice)


@operation(
    _effects,
    exit_code=lambda seen: 130 if seen["interrupted"] else 0,
    stops_safely=True,
    chat_cap=by_budget,
)
def observe(
    context: Context,
    source: Annotated[
        str,
        About(
            "A run; a trainer_state.json or its folder; a JSON Lines log; or trackio:PROJECT.",
            positional=True,
        ),
    ] = "last",
    run: Annotated[
        str | None, About("Which run of a Trackio project. By default, the latest.", metavar="NAME")
    ] = None,
    follow: Annotated[bool, About("Keep watching until the training ends.")] = False,
    timeout: Annotated[
        float | None, About("With --follow: stop watching after this long.", metavar="SECONDS")
    ] = None,
    best_reward: Annotated[
        float | None, About("The highest reward there is, to tell solved from stuck.", metavar="N")
    ] = None,
    diagnose: Annotated[bool, About("Add a chat model's reading of the numbers.")] = False,
    provider: Annotated[str | None, About("Who reads them.", metavar="PROVIDER")] = None,
    model: Annotated[str | None, About("Which of its models.", metavar="MODEL")] = None,
    max_budget_usd: Annotated[
        str | None, About("The most that the reading may cost.", metavar="DOLLARS")
    ] = None,
) -> dict[str, Any]:
    """`findings` says what the curves show. Only a held-out comparison shows a model is better."""

    def find() -> sources.Source:
        return sources.find(context, source, run)

    def look(found: sources.Source) -> dict[str, Any]:
        history = found.read(context.poll)
        for stage in history.stages if best_reward is not None else ():
            stage.best_reward = best_reward
        return picture(history, found.path) | {"diagnosis": None, "interrupted": False}

    budget = setting("max_budget_usd", context.cwd, max_budget_usd) if diagnose else None
    cap = parse_dollars(budget, "--max-budget-usd") if budget else None
    if follow and timeout is None and context.tokens and not find().run:
        raise _invalid("Such a log may never say that it has ended.", "Add --timeout SECONDS.")
    seen = following.follow(context, find, look, timeout) if follow else look(find())
    if diagnose and not seen["interrupted"]:
        seen["diagnosis"] = diagnosing.diagnose(context, provider, model, cap, seen)
    return seen


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
