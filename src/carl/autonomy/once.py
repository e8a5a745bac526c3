"""A call that may have been made before a crash: what finished is not done again."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from carl.autonomy.notes import Note
from carl.autonomy.waiting import Waiting
from carl.runtime import gate, index, recording, registry, trace
from carl.runtime.access import approvals
from carl.runtime.operation import Answer, Context
from carl.runtime.runs import RESUMABLE, Run
from carl.runtime.sentinels.case import paths_of, run_id_of
from carl_core.errors import Refused
from carl_core.redaction import redact
from carl_core.steps import Step, new_id

TRAINING = ("train", "demo")
IRREVERSIBLE = {"spend", "publish"}

Request = dict[str, Any]
Ask = Callable[[Request], Answer | None]


class Called(NamedTuple):
    value: Any
    exit_code: int
    whole: bool = True
    """A step keeps only so much of a result."""


def once(
    note: Note,
    name: str,
    arguments: Mapping[str, Any],
    context: Context,
    checks: Sequence[gate.Check] = (),
) -> Called:
    """Calls with the same `context.call_id` are the same call."""
    # The work isn't done until the run is.
    arguments = {key: value for key, value in arguments.items() if key != "detach"}
    earlier = _attempts(name, context)
    if earlier and name in TRAINING and (run := _run_of(arguments, context)):
        while (record := run.read())["status"] == "running":
            context.poll()
            time.sleep(0.5)
        if record["status"] not in RESUMABLE:
            _make_up_for(earlier, record)
            return Called(record, index.load(name).exit_code(record))
        name, arguments = "train", {"resume": run.id, "device": arguments.get("device")}
    elif finished := [step for step in earlier if step.outcome == "ok"]:
        return Called(finished[-1].output, finished[-1].details["exit_code"], whole=False)
    elif earlier and _could_happen_twice(earlier[-1], arguments):
        _require_leave(note, earlier[-1])
    elif earlier and arguments.get("rerun") and runs_of(context, str(context.call_id)):
        arguments = {**arguments, "rerun": False}
    if earlier and (name in TRAINING or not note.identity):
        context.ask = partial(_as_before, note, earlier, context.ask)
    value = gate.run(name, arguments, context, checks)
    return Called(value, index.load(name).exit_code(value))


def trained_alike(note: Note, arguments: Mapping[str, Any], context: Context) -> str | None:
    """The run that the note has finished with these arguments, if its files are as they were."""
    given = redact({key: value for key, value in arguments.items() if key != "detach"})
    if given.keys() & {"from_queue", "resume", "dry_run"}:
        return None
    for step in reversed(trace.steps(chain=context.chain.id, action="train", outcome="ok")):
        if step.input == given and is_within(step.details.get("call_id"), note.id):
            read = paths_of(step, "read")
            same = all(each.exists() and each.stat().st_ctime < step.time for each in read)
            return run_id_of(step) if same else None
    return None


def runs_of(context: Context, prefix: str) -> list[dict[str, Any]]:
    """Those that one call made, or all calls whose ids go on from `prefix`. Oldest first."""
    known = registry.known_runs(context.cwd, everywhere=False)
    records = reversed(registry.newest_first(known, context.warn_of))
    return [each for each in records if is_within(each.get("call_id"), prefix)]


def is_within(call_id: str | None, prefix: str) -> bool:
    return f"{call_id}.".startswith(f"{prefix}.")


def _attempts(name: str, context: Context) -> list[Step]:
    """Those that got past the gate and did more than read, oldest first."""
    # A step goes from the first of these to the second, so in this order none is missed.
    steps = [*recording.unfinished(), *trace.steps(chain=context.chain.id)]
    names = (name, "train") if name in TRAINING else (name,)
    own = {
        step.id: step
        for step in steps
        if step.details.get("call_id") == context.call_id and step.action in names
    }
    return sorted(filter(_acted, own.values()), key=lambda step: step.time)


def _could_happen_twice(step: Step, arguments: Mapping[str, Any]) -> bool:
    # A camp knows its job by the call's id, and gives the same one again.
    is_keyed = step.action == "train" and arguments.get("managed")
    return bool(IRREVERSIBLE.intersection(step.details["effects"])) and not is_keyed


def _acted(step: Step) -> bool:
    return bool(step.details.get("admitted")) and step.details["effects"] != ["read"]


def _run_of(arguments: Mapping[str, Any], context: Context) -> Run | None:
    made = [each["run_id"] for each in runs_of(context, str(context.call_id))]
    reference = made[-1] if made else arguments.get("resume")
    if not reference:
        return None
    return registry.find(context.cwd, reference, context.warn_of, trained=True)


def _make_up_for(earlier: list[Step], record: dict[str, Any]) -> None:
    """If the kill came between the run's end and its step, nothing would say whose run it is."""
    if any(step.outcome == "ok" for step in earlier):
        return
    last = earlier[-1]
    details = last.details | {"exit_code": index.load("train").exit_code(record), "of": last.id}
    recording.keep(
        replace(last, id=new_id(), outcome="ok", output=redact(record), error=None, details=details)
    )


def _as_before(note: Note, earlier: list[Step], ask: Ask | None, new: Request) -> Answer | None:
    """The person's yes was for the whole call, so going on with it needs no other."""
    given = {step.details["authority"].get("approval") for step in earlier}
    for old in (each for each in approvals.requests() if each["id"] in given):
        same = {*new["needs"]} <= {*old["needs"]} and new["code"] == old["code"]
        if same and not IRREVERSIBLE.intersection(use["effect"] for use in new["uses"]):
            return Answer(True, f"Goes on with {old['id']}, in note {note.id[:8]}.", ())
    return ask(new) if ask else None


def _require_leave(note: Note, step: Step) -> None:
    reply = note.reply_to(step.id)
    if reply and reply["approved"]:
        return
    if reply:
        raise Refused(
            "carl.approval.rejected",
            f"The person said not to repeat {step.action}. {reply['text'] or ''}".strip(),
            "It may have happened already.",
        )
    raise Waiting(
        "confirmation",
        f"{step.action} was cut off, and may or may not have taken effect.",
        f"Look first (`carl trace show {step.id[:8]}`): approving does it again.",
        step.id,
    )
