"""`carl evolve run`, `list`, `show` and `targets`."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from carl.evolution import record, showing
from carl.evolution.deploying import flow
from carl.llm import choosing
from carl.runtime.access.places import project_of
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Device, Use, operation
from carl.runtime.project import CONFIG_NAME

Result = dict[str, Any]
_TEXTS = ("candidates", "rounds", "current", "winner", "diff")


def _number(text: str) -> About:
    return About(text, metavar="N")


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    from carl.evolution import settings

    asked = settings.from_flags(context, given)
    for use in settings.target_uses(context, asked):
        if not given["dry_run"] or use.effect not in ("spend", "write"):
            yield use
    if given["dry_run"]:
        return
    choice = settings.proposer_of(context, asked)
    # It runs a model for as long as a training does.
    yield from (Use("write"), Use("train"), *choosing.uses(choice))
    if choice.may_cost:
        yield Use("spend", dollars=Decimal(asked["max_usd"]))
    file = asked["config"] and Path(asked["config"])
    yield from flow.uses_to_deploy(context, settings.kind_of(asked), file)


def _chat_cap(given: Mapping[str, Any]) -> str | None:
    """On a resume, --max-usd would replace the cap on all that the evolution has cost."""
    return None if given.get("resume") else "max_usd"


@operation(_effects, stops_safely=True, unrecorded=_TEXTS, chat_cap=_chat_cap)
def run(
    context: Context,
    config: Annotated[
        str | None, About("Evolve its system prompt. By default, carl.yaml.", metavar="FILE")
    ] = None,
    target: Annotated[
        str | None, About("Or a prompt or skill of the agent: see `evolve targets`.", metavar="KEY")
    ] = None,
    model: Annotated[
        str | None, About("Who is given the prompt. By default, its usual model.", metavar="MODEL")
    ] = None,
    provider: Annotated[
        str | None, About("With --target: the provider of that model.", metavar="PROVIDER")
    ] = None,
    examples: Annotated[
        str | None, About("With --target. By default, the recorded trajectories.", metavar="FILE")
    ] = None,
    tasks: Annotated[
        Sequence[str],
        About("With --target: of the agent suite; may be repeated.", "--task", "TASK"),
    ] = (),
    no_suite: Annotated[bool, About("With --target: leave out the agent suite.")] = False,
    proposer: Annotated[
        str | None,
        About("Who writes new prompts. By default, your chat model.", metavar="PROVIDER:MODEL"),
    ] = None,
    max_calls: Annotated[
        int | None,
        _number("The most scorings and proposals. By default, 2000, or 400 with --target."),
    ] = None,
    max_usd: Annotated[
        str | None, About("The most that all of it may cost. By default, 5.", metavar="DOLLARS")
    ] = None,
    max_length: Annotated[int | None, _number("The longest new prompt, in characters.")] = None,
    patience: Annotated[
        int | None, _number("Stop after so many rounds with no gain. By default, 8.")
    ] = None,
    batch: Annotated[
        int | None, _number("Examples in a round. By default, 8, or 4 with --target.")
    ] = None,
    dev_rows: Annotated[
        int | None,
        _number("The most rows that rank the prompts. By default, 64, or 24 with --target."),
    ] = None,
    test_rows: Annotated[
        int | None,
        _number("The most rows that give the verdict. By default, 500, or 60 with --target."),
    ] = None,
    seed: Annotated[int | None, _number("Of the search.")] = None,
    canary: Annotated[
        float | None, About("If the policy deploys it: to this share first.", metavar="SHARE")
    ] = None,
    resume: Annotated[
        str | None, About("Go on with this evolution: an id, or `last`.", metavar="ID")
    ] = None,
    dry_run: Annotated[bool, About("Show the examples and the budget. Call no model.")] = False,
    device: Device = None,
) -> Result:
    """It can take as long as a training. A better prompt then waits for approval."""
    given = dict(locals())
    from carl.evolution import settings

    asked = settings.from_flags(context, given)
    require_extra("evolve")
    from carl.evolution import running

    if dry_run:
        return running.outline(context, asked)
    if resume is None:
        return showing.whole(running.start(context, asked).read())
    return showing.whole(running.resume(context, asked, record.find(context, resume)).read())


@operation({"read"})
def list_evolutions(
    context: Context,
    everywhere: Annotated[bool, About("Include other projects' evolutions.", flag="--all")] = False,
) -> list[Result]:
    project = None if everywhere and not context.principal.is_agent else project_of(context)
    return [*map(showing.brief, record.records(project, context.warn_of))]


def _reads_the_prompt(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    """The record holds the config's prompt, so who may not read the one may not see the other."""
    yield Use("read")
    if file := record.find(context, given["evolution"]).read()["file"]:
        yield Use("read", Path(file))


@operation(_reads_the_prompt, unrecorded=_TEXTS)
def show(
    context: Context,
    evolution: Annotated[
        str, About("An id, a unique prefix, or `last`.", positional=True)
    ] = "last",
) -> Result:
    return showing.whole(record.find(context, evolution).read())


def _reads_the_config(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read")
    if (file := project_of(context) / CONFIG_NAME).is_file():
        yield Use("read", file)


@operation(_reads_the_config)
def targets(context: Context) -> list[Result]:
    from carl.evolution.targets import task
    from carl.evolution.targets.agent import opening

    return [*task.listed(context), *opening.listed(context)]
