"""The judges' flags on `carl eval`. Commands that use no judge import only this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.evals.making import Means, scorer_uses
from carl.evals.scorers import JUDGE
from carl.runtime.operation import About, Context, Use
from carl.runtime.runs import Run
from carl_core.errors import InputError

Judges = Annotated[
    Sequence[str],
    About("A model as judge; may be repeated.", flag="--judge", metavar="PROVIDER:MODEL[@URL]"),
]
Rubric = Annotated[str | None, About("What the judges look for.", metavar="TEXT")]
Sentinel = Annotated[
    str | None, About("The check beside the judges. By default, from the rows.", metavar="SCORER")
]
Mode = Annotated[str | None, About("grade, or pairwise: against the reference.", metavar="MODE")]
Budget = Annotated[str | None, About("The most that the judges may cost.", metavar="DOLLARS")]

FLAGS = {
    "judges": ("models", "--judge"),
    "rubric": ("rubric", "--rubric"),
    "sentinel": ("sentinel", "--sentinel"),
    "judge_mode": ("mode", "--judge-mode"),
    "max_budget_usd": ("max_budget_usd", "--max-budget-usd"),
}
"""By an operation's parameter: the key that it sets, and its flag."""


def any_in(arguments: Mapping[str, Any]) -> str | None:
    """The first of these flags that was given."""
    given = (name for name in FLAGS if arguments.get(name) not in (None, (), []))
    return next((FLAGS[name][1] for name in given), None)


def implied(arguments: Mapping[str, Any]) -> str | None:
    """The scorer that the arguments ask for."""
    scorer: str | None = arguments["scorer"]
    if (flag := any_in(arguments)) and scorer not in (None, JUDGE):
        message = f"The scorer {scorer} takes no {flag}."
        raise InputError("carl.usage.invalid", message, "Pass --scorer judge, or no --scorer.")
    return JUDGE if flag else scorer


def means(
    scorer: str | None,
    context: Context,
    arguments: Mapping[str, Any],
    pattern: str | None,
    run: Run | None = None,
) -> Means:
    if scorer != JUDGE:
        return Means(context, pattern)
    from carl.evals.judging import given

    return Means(context, pattern, given.settled(context.cwd, arguments, run))


def uses(
    scorer: str | None,
    context: Context,
    arguments: Mapping[str, Any],
    pattern: str | None,
    run: Run | None = None,
) -> Iterator[Use]:
    if scorer == JUDGE:
        from carl.evals.judging import given

        yield from given.reads(context.cwd, run)
    yield from scorer_uses(scorer or "", means(scorer, context, arguments, pattern, run))
