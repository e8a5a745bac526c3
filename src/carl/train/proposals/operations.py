"""`carl queue proposals`, `propose` and `dismiss`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from carl.runtime import registry, uses
from carl.runtime.operation import About, Context, Use, operation
from carl.train.needs import data_uses
from carl.train.proposals import leaving, store
from carl.train.proposals.experiment import trained_run
from carl.train.proposals.facts import facts_of, of_evaluation, require_result
from carl.train.proposals.store import RULES, Queue
from carl_core.errors import CarlError, InputError

LONGEST_REASON = 2000
LONGEST_SETTINGS = 8000

Arguments = Mapping[str, Any]


def _list_effects(context: Context, given: Arguments) -> Iterator[Use]:
    run = given["run"]
    yield Use("read") if run is None else uses.of_run(context, run, trained=True)


@operation(_list_effects)
def list_proposals(
    context: Context,
    run: Annotated[str | None, About("Only this run's.", metavar="RUN")] = None,
    everything: Annotated[bool, About("Also those that are closed.", flag="--all")] = False,
) -> list[dict[str, Any]]:
    """The first is the one that `train` with `from_queue` would run."""
    queue, only = Queue(context), None
    if run is not None:
        only = registry.find(context.cwd, run, context.warn_of, trained=True).id
    found = [queue.described(each) for each in queue.proposals if only in (None, each.run.id)]
    shown = [each for each in found if everything or each["status"] == "open"]
    return sorted(shown, key=lambda each: each["status"] != "open")


def _propose_effects(context: Context, given: Arguments) -> Iterator[Use]:
    settings, reason = given["settings"], (given["reason"] or "").strip()
    if bool(settings) != bool(reason):
        raise _invalid(
            "A proposal needs a reason." if settings else "A reason needs a change.",
            'Try --set training.steps=200 --reason "The loss was still falling."',
        )
    if len(reason) > LONGEST_REASON or sum(map(len, settings)) > LONGEST_SETTINGS:
        limits = f"A reason is at most {LONGEST_REASON} characters, and the settings"
        raise _invalid(f"{limits} {LONGEST_SETTINGS}.", "Keep it to one idea.")
    if settings and given["evaluation"] is not None:
        raise _invalid("--evaluation is for CARL's rules to read.", "With --set, leave it out.")
    yield from (uses.of_run(context, given["run"], trained=True), Use("write"))
    if given["evaluation"] is not None:
        yield uses.of_run(context, given["evaluation"])
    if settings:
        start = leaving.start_of(trained_run(context, given["run"]), context)
        yield from data_uses(start.load())
        yield from data_uses(start.load(settings))


@operation(_propose_effects)
def propose(
    context: Context,
    run: Annotated[str, About("The finished run whose config is changed.", positional=True)],
    settings: Annotated[
        Sequence[str], About("The change; may be repeated.", flag="--set", metavar="KEY=VALUE")
    ] = (),
    reason: Annotated[str | None, About("What in the run points to it.", metavar="TEXT")] = None,
    evaluation: Annotated[
        str | None, About("A `carl eval run` of it, for the rules to read too.", metavar="RUN")
    ] = None,
) -> dict[str, Any]:
    """It trains nothing, and can't change `eval` or the test rows. With only `run`, CARL's rules
    of thumb propose."""
    found = trained_run(context, run)
    require_result(found, leaving.KIND)
    if settings:
        return leaving.as_given(found, settings, reason or "", context)
    facts = facts_of(found)
    if evaluation is not None:
        scored = registry.find(context.cwd, evaluation, context.warn_of)
        facts["evaluation"] = of_evaluation(scored, found)
    if not (left := leaving.by_rules(found, facts, context)):
        raise CarlError(
            "carl.proposal.exhausted",
            f"What CARL's rules suggest after run {found.id} has all been tried or dismissed.",
            "Give a change of your own, with --set and --reason.",
        )
    return left


def _dismiss_effects(context: Context, given: Arguments) -> Iterator[Use]:
    found = Queue(context).find(given["proposal"])
    yield Use("read", found.file)
    # Anyone else's is protected, as their run is.
    own = found.written.author == RULES or found.written.session == context.principal.session
    yield Use("write", None if own else found.file)


@operation(_dismiss_effects)
def dismiss(
    context: Context,
    proposal: Annotated[str, About("Its id, a unique prefix, or `last`.", positional=True)],
) -> dict[str, Any]:
    """The rules won't propose it again."""
    with store.changing(context) as queue:
        for use in _dismiss_effects(context, {"proposal": proposal}):
            context.require(use)
        found = queue.find(proposal)
        if not found.written.dismissed_by:
            queue.require_open(found)
            by = {"dismissed_by": context.principal.label}
            (found := replace(found, written=found.written.model_copy(update=by))).save()
        return queue.described(found)


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
