"""`carl hypothesize`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.runtime import uses
from carl.runtime.operation import About, Context, Use, by_budget, operation
from carl_core.errors import InputError

LONGEST = 2000
_OF_A_NEW_ONE = ("statement", "settings", "predict", "config", "model", "data", "run", "output")


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    if given["check"] is not None:
        if any(given[name] for name in _OF_A_NEW_ONE):
            raise _invalid("--check takes a run, and nothing else.", "Try --check last.")
        yield uses.of_run(context, given["check"], trained=True)
        return
    statement = (given["statement"] or "").strip()
    proposes = given["run"] is not None and not given["settings"] and given["predict"] is None
    if not statement and not (proposes and given["statement"] is None):
        hint = 'Try carl hypothesize "rank 32 will raise accuracy to 90%".'
        raise _invalid("There is no statement.", hint)
    if len(statement) > LONGEST:
        raise _invalid(f"A statement is at most {LONGEST} characters.", "Keep it to one idea.")
    if given["run"] is not None and given["config"] is not None:
        raise _invalid("It starts from --run or from --config, not both.", "Leave one out.")
    from carl.agent.hypotheses import making

    yield from making.uses(context, given)


@operation(_effects, chat_cap=by_budget)
def hypothesize(
    context: Context,
    statement: Annotated[
        str | None, About("What you expect. With --run and none, one is proposed.", positional=True)
    ] = None,
    settings: Annotated[
        Sequence[str], About("The change; may be repeated.", flag="--set", metavar="KEY=VALUE")
    ] = (),
    predict: Annotated[
        str | None,
        About(
            "score=0.9; gain=0.03, over the same training without the change; or lift=0.1, over "
            "the untrained model.",
            metavar="PREDICTION",
        ),
    ] = None,
    config: Annotated[
        str | None, About("Start from this file. By default, carl.yaml.", metavar="FILE")
    ] = None,
    run: Annotated[str | None, About("Start from this run's config.", metavar="RUN")] = None,
    model: Annotated[str | None, About("The model to start from.", metavar="MODEL")] = None,
    data: Annotated[str | None, About("The training rows to start from.", metavar="DATA")] = None,
    output: Annotated[
        str | None, About("By default, a new file in hypotheses/.", metavar="FILE")
    ] = None,
    force: Annotated[bool, About("Replace the file that --output names.")] = False,
    check: Annotated[
        str | None, About("Write nothing: say whether this run's prediction held.", metavar="RUN")
    ] = None,
    provider: Annotated[str | None, About("Who reads the statement.", metavar="PROVIDER")] = None,
    max_budget_usd: Annotated[
        str | None, About("The most that the chat model may cost.", metavar="DOLLARS")
    ] = None,
) -> dict[str, Any]:
    """Pass `statement`, `settings` and `predict`, train the config, then call it with `check`."""
    arguments = dict(locals())
    from carl.agent.hypotheses import judging, making
    from carl.train.proposals import experiment

    if check is None:
        return making.make(context, arguments)
    found = experiment.trained_run(context, check)
    if not (judged := judging.judge(found, context)):
        raise InputError(
            "carl.hypothesis.none",
            f"Run {found.id} tests no hypothesis.",
            "Name a run of a config that `carl hypothesize` wrote. `carl run list` shows them.",
        )
    return judged


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
