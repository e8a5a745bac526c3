"""Leaving a proposal: by the rules of thumb, or as someone gives it."""

from collections.abc import Sequence
from typing import Any

from carl.runtime.operation import Context
from carl.runtime.runs import Run, now
from carl.train.keys import changes
from carl.train.proposals import advice, earlier, store
from carl.train.proposals.experiment import Start
from carl.train.proposals.store import RULES, Proposal, Queue, Written
from carl_core.errors import InputError
from carl_core.hashing import hash_value
from carl_core.redaction import mask, mask_all

KIND = "proposal"


def start_of(run: Run, context: Context, *, reads_data: bool = False) -> Start:
    if adapted := run.read().get("adapted"):
        message = f"Run {run.id} is a test-time update, and has no training to change."
        hint = f"Propose a change to run {adapted['from_run']}."
        raise InputError("carl.proposal.exhausted", message, hint)
    return Start.after(run, context, kind=KIND, reads_data=reads_data)


def by_rules(
    run: Run, facts: advice.Facts, context: Context, *, going_back: bool = False
) -> dict[str, Any] | None:
    """None if all that they suggest has been tried or dismissed. Asking twice leaves one."""
    start = start_of(run, context)
    # Once proposals follow one another, the test rows have chosen which run to build on.
    followed = going_back or bool(facts["held_out"] and run.read().get("from_proposal"))
    with store.changing(context) as queue:
        _require_here(queue, run)
        for idea in earlier.untried(start, facts, queue.history):
            reason = f"{idea.reason} The guess: {idea.statement[0].lower()}{idea.statement[1:]}."
            saw = followed or advice.rests_on_test_rows(idea, facts, start.settled.keys)
            new = _proposal(start, idea.assignments, reason, RULES, saw_test_rows=saw)
            if not (known := queue.with_id(new.id)):
                return queue.add(new)
            if queue.is_open(known):
                return queue.described(known)
    return None


def as_given(run: Run, settings: Sequence[str], reason: str, context: Context) -> dict[str, Any]:
    start, principal = start_of(run, context, reads_data=True), context.principal
    # The person trains it with their own rights, and may not read it first.
    if principal.is_agent and (overreach := start.overreach(settings)):
        hint = "Tell the person what you would change."
        raise InputError("carl.proposal.overreach", overreach, hint)
    new = _proposal(
        start, settings, reason, principal.label, saw_test_rows=bool(run.read()["gate"])
    )
    with store.changing(context) as queue:
        _require_here(queue, run)
        known = queue.with_id(new.id)
        if known and (principal.is_agent or not known.written.dismissed_by):
            queue.require_open(known)
            if known.written.rank >= new.written.rank:
                return queue.described(known)
        if twin := queue.history.run_with(new.written.keys, run):
            message = f"Run {twin.id} has that very config."
            hint = f"See `carl eval compare {run.id} {twin.id}`, or propose another change."
            raise InputError("carl.proposal.tried", message, hint)
        return queue.add(new)


def _require_here(queue: Queue, run: Run) -> None:
    if all(record["run_id"] != run.id for record in queue.history.records):
        message = f"Run {run.id} is not this project's, so it can have no proposal here."
        raise InputError("carl.proposal.elsewhere", message, "Go to the folder that it began in.")


def _proposal(
    start: Start, settings: Sequence[str], reason: str, author: str, *, saw_test_rows: bool
) -> Proposal:
    assert start.run
    keys, context = start.changed(settings).keys, start.context
    moved = changes(start.settled.keys, keys)
    written = Written(
        # Of the effect, so that another spelling of a change is the same proposal.
        id=hash_value([start.run.id, {each["key"]: each["to"] for each in moved}])[:10],
        settings=[*settings],
        reason=mask(" ".join(reason.split())).encode(errors="replace").decode(),
        author=author,
        session=None if author == RULES else context.principal.session,
        created_at=now(),
        folder=str(context.cwd.resolve()),
        changes=mask_all(moved),
        keys=keys,
        saw_test_rows=saw_test_rows,
    )
    return Proposal(start.run, written)
