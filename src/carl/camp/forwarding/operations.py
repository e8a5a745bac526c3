"""`carl ledger replay` and `carl camp activity`."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, get_args

from carl.camp import session as sessions
from carl.camp.forwarding import hook, outbox, seals
from carl.runtime import consent, trace
from carl.runtime.ledger import layout, lines, verification
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import InputError, Refused
from carl_core.retry import Transient
from carl_core.steps import Outcome

Result = dict[str, Any]


def _replay_uses(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if arguments["everything"]:
        # It reaches back past the consent, so it is the person's to ask for.
        yield Use("govern")
    yield sessions.require().use(consent="telemetry")


@operation(_replay_uses, exit_code=lambda result: 3 if result["refused"] or result["lost"] else 0)
def replay(
    context: Context,
    everything: Annotated[
        bool, About("Also blocks from before the login or the consent.", flag="--all")
    ] = False,
) -> Result:
    from carl.camp.client import Client
    from carl.camp.forwarding.sending import Delivery

    if hook.is_disabled():
        message = f"Forwarding is turned off by {hook.SWITCH}."
        raise Refused("carl.forwarding.disabled", message, "Unset it, and run this again.")
    session = sessions.require()
    if everything:
        steps, content = _steps_in_the_ledger(), consent.given("telemetry_content")
        while some := list(islice(steps, 1000)):
            outbox.adopt(session.account, some, content=content)
    outbox.try_again(session.account)
    with Client(session, poll=context.poll) as camp:
        delivery = Delivery(camp, context.poll)
        try:
            delivery.send_all(recheck=True)
        except Transient as error:
            error.hint = f"{error.hint or ''} Nothing is lost: run this again later.".strip()
            error.context = {"waiting": outbox.counts(session.account)["waiting"]}
            raise
    outbox.note_fault(session.account, None)
    return {
        "url": session.url,
        "sent": delivery.blocks,
        "already_there": delivery.already_there,
        "steps_sent": delivery.steps,
        **outbox.counts(session.account),
        "lost": delivery.lost,
        "refusals": outbox.refusals(session.account),
    }


def _steps_in_the_ledger() -> Iterator[tuple[str, float, float]]:
    """A line that isn't a signed block is no record. `carl ledger verify` tells of those."""
    if not (key := verification.own_key()):
        return
    public = lines.public_key(key)
    with layout.snapshot(layout.folder()) as chain:
        for line in chain.oldest_first():
            if lines.label_of(line) and lines.is_signed(line, public):
                step = seals.step_in(line)
                yield step.id, step.time, step.time + step.duration


def _at_the_camp(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield sessions.require().use()


@operation(_at_the_camp)
def activity(
    context: Context,
    step: Annotated[
        str | None, About("One step in full: the start of its id, or `last`.", positional=True)
    ] = None,
    member: Annotated[str | None, About("Only this member's.", metavar="NAME")] = None,
    actor: Annotated[str | None, About("Only this actor's, such as agent or a name.")] = None,
    action: Annotated[str | None, About("Only this action, such as train or 'data.*'.")] = None,
    outcome: Annotated[str | None, About("ok, denied, schema_error or error.")] = None,
    limit: Annotated[int, About("How many of the latest steps to list.", metavar="N")] = 20,
) -> Result:
    from carl.camp.client import Client

    if not 1 <= limit <= 1000:
        raise InputError("carl.usage.invalid", "--limit is from 1 to 1000.", "Try 20.")
    if outcome not in (None, *get_args(Outcome)):
        hint = f"Choose from {', '.join(get_args(Outcome))}."
        raise InputError("carl.usage.invalid", f"There is no outcome '{outcome}'.", hint)
    only = trace.patterns(actor, action) | {"member": member, "outcome": outcome, "step": step}
    if context.principal.is_agent:
        # As on this machine, an agent is shown only its own session.
        only["chain"] = context.principal.session or "none"
    with Client(poll=context.poll) as camp:
        found = camp.get("/api/axon/activity", limit=limit, **only)
    if not (isinstance(found, dict) and {"org", "scope", "steps", "ledgers"} <= found.keys()):
        raise camp.not_a_camp("no activity")
    return found | {"warnings": [*_why_little_is_sent()]}


def _why_little_is_sent() -> Iterator[dict[str, str]]:
    if hook.is_disabled():
        message = f"This command isn't forwarded, since {hook.SWITCH} is set."
        yield {"code": "carl.forwarding.disabled", "message": message}
    elif not consent.given("telemetry"):
        message = "This machine sends nothing. To allow it: `carl consent set telemetry on`."
        yield {"code": "carl.consent.required", "message": message}
