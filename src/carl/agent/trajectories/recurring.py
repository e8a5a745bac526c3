"""A kind of failure that keeps coming back leaves a note, which proposes an evolution."""

import time
from typing import Any

from carl.agent import conditions
from carl.agent.trajectories import blame, closings
from carl.agent.trajectories.closings import Closing
from carl.agent.wording import PROMPTS
from carl.runtime import gate
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError

ENOUGH = 5
WITHIN_SECONDS = 3600
_OPEN = ("queued", "processing", "waiting")
_OF_THE_REPLY = ("carl.agent.empty", "carl.agent.length", "carl.agent.refusal")
_OF_TRAINING = ("carl.config.", "carl.train.", "carl.data.", "carl.model.")
_OF_ANY_WORKER = (blame.NO_REPORT, *_OF_THE_REPLY)


def prompt_for(kind: str, closing: Closing) -> str | None:
    """The key of the prompt that might have prevented it."""
    if not closing.model:
        return None
    if closing.source == "note":
        own = f"worker.{closing.actor.rpartition('/')[2]}"
        return own if own in PROMPTS and kind not in _OF_ANY_WORKER else "worker.conduct"
    if kind in _OF_THE_REPLY:
        return "role"
    return "training_steps" if kind.startswith(_OF_TRAINING) else "tool_use"


def propose_if_due(context: Context, latest: Closing) -> None:
    if conditions.current().most_turns is not None:
        # The agent suite: its state is thrown away, and nobody would read the note.
        return
    hour_ago = time.time() - WITHIN_SECONDS
    recent = closings.kept(latest.folder, hour_ago)
    for kind in dict.fromkeys(kind for kind, _ in latest.failures):
        key = prompt_for(kind, latest)
        found = [
            (at, each.id)
            for each in recent
            for own, at in each.failures
            if own == kind and at >= hour_ago and prompt_for(kind, each) == key
        ]
        if key and len(found) >= ENOUGH:
            _propose(context, latest, kind, key, sorted(found))


def _propose(
    context: Context, latest: Closing, kind: str, key: str, found: list[tuple[float, str]]
) -> None:
    def queue(name: str, **arguments: Any) -> Any:
        return gate.run(f"queue.{name}", arguments, Context(latest.folder, tokens=()))

    command = f"/evolve run --target {key}"
    earlier = [each for each in queue("list", everything=True) if each["content"] == command]
    if any(each["status"] in _OPEN for each in earlier):
        return
    # What failed before the last such note was dealt with has had its answer.
    dealt_with = max((each["updated"] for each in earlier), default=0)
    if len(fresh := [(at, id) for at, id in found if at > dealt_with]) < ENOUGH:
        return
    ids = [*dict.fromkeys(id for _, id in fresh)]
    why = f"{len(fresh)} failures of the kind {kind} within an hour. A better `{key}` may help."
    evidence = {"kind": kind, "count": len(fresh), "trajectories": ids}
    told = (
        f"{why} See `carl trace trajectories ID` for {', '.join(id[:8] for id in ids[-ENOUGH:])}."
    )
    lack = _what_it_lacks(latest, key)
    if note := queue("hold", text=command, why=told + lack, evidence=evidence, since=fresh[0][0]):
        id = note["id"][:8]
        said = f"{why} Note {id} proposes evolving it, and waits for `carl queue approve {id}`."
        data = {"note": note["id"], "target": key, **evidence}
        context.emit(Event("proposal", said + lack, data))


def _what_it_lacks(latest: Closing, key: str) -> str:
    """Five failures may be too few examples, which is better known before the approval."""
    try:
        gate.run("evolve.run", {"target": key, "dry_run": True}, Context(latest.folder, tokens=()))
    except CarlError as error:
        return f" It can't run yet. {error.message} {error.hint or ''}".rstrip()
    return ""
