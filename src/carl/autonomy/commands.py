"""A note of slash commands. They run in order, as whoever left the note, and no model is asked."""

import json
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

from carl.agent.hooks import Hooks
from carl.agent.trajectories import keeping
from carl.agent.watchdog import watched
from carl.autonomy import notes
from carl.autonomy.once import Called, is_within, once
from carl.autonomy.sitting import Command, Sitting, may_pass
from carl.autonomy.waiting import as_waiting
from carl.runtime import gate, index, trace, trust
from carl.runtime.access import tokens
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl.runtime.spool import Spool
from carl_core.errors import CarlError, InputError, Interrupted, Refused, as_carl_error
from carl_core.files import to_json
from carl_core.redaction import mask_all, redact
from carl_core.steps import Chain

LONGEST_RESULT = 64 * 1024
MOST_ROWS = 20
SAID_NO = "carl.queue.command_failed"
_NAMING_A_RUN = ("run", "model", "baseline", "candidate", "anchor", "resume", "check")
_ATTENDED = (
    *("ask", "session.compact", "session.resume", "process.spawn", "camp.login"),
    *("metrics.serve", "camp.serve", "heartbeat.run", "heartbeat.stop"),
)
"""They need a person, or never end."""


def carry_out(sitting: Sitting) -> dict[str, Any]:
    note, stop = sitting.note, None
    try:
        result = _in_order(sitting)
        stop = "done"
        return result
    except CarlError as error:
        # A command's own no is a finding. Any other error is judged by its step.
        stop = None if error.code == SAID_NO else "error"
        raise
    finally:
        keeping.close_calls(
            sitting.context,
            Chain(sitting.work.get("chain", note.id), note.author),
            source="note",
            project=note.root,
            began=note.created,
            stop=None if sitting.context.stop_requested else stop,
            session=note.id,
            belongs=lambda step: is_within(step.details.get("call_id"), note.id),
        )


def _in_order(sitting: Sitting) -> dict[str, Any]:
    commands = sitting.parse(sitting.note.content)
    for command in commands:
        _refuse_if_unfit(command)
        _refuse_more_work(sitting.note, command)
    steps = [each for each in sitting.work.get("steps", ()) if each["status"] == "ok"]
    for at, command in enumerate(commands[len(steps) :], len(steps)):
        typed, name, arguments = command = _with_own_last(command, steps)
        sitting.say(f"[{at + 1}/{len(commands)}] {typed}")
        step: dict[str, Any] = {"command": typed, "operation": name, "arguments": arguments}
        failed = sitting.work.get("failed_calls", 0)
        try:
            called = _call(sitting, command, f"{sitting.note.id}.{at}-{failed}")
        except Exception as cause:
            error = as_carl_error(cause)
            if not (isinstance(error, Interrupted) or may_pass(error) or as_waiting(error)):
                step |= {"status": "failed", "exit_code": error.exit_code, "error": error.to_dict()}
                _keep(sitting, [*steps, step], commands, failed_calls=failed + 1)
            raise
        step |= {"status": "failed" if called.exit_code else "ok", "exit_code": called.exit_code}
        steps.append(step | _kept(called))
        # Once it has failed for good, a retry is a new call rather than this one's remainder.
        _keep(sitting, steps, commands, failed_calls=failed + bool(called.exit_code))
        if called.exit_code:
            raise _said_no(sitting, typed, called)
        sitting.progressed()
    count = len(commands)
    summary = f"{commands[0][0]} ran." if count == 1 else f"All {count} commands ran."
    return {"summary": summary, "error": None, "steps": steps}


def _with_own_last(command: Command, done: Sequence[dict[str, Any]]) -> Command:
    """`last` is the note's own run, whatever the person has trained meanwhile."""
    typed, name, arguments = command
    makers = ("train", "demo", *["eval.run"] * name.startswith(("run.", "eval.compare")))
    made = [each["result"].get("run_id") for each in done if each["operation"] in makers]
    if not (own := next(filter(None, reversed(made)), None)):
        return command
    named = [it for it in index.load(name).parameters if it.name in _NAMING_A_RUN]
    latest = [it.name for it in named if arguments.get(it.name, it.default) == "last"]
    return typed, name, arguments | dict.fromkeys(latest, own)


def _refuse_if_unfit(command: Command) -> None:
    typed, name, arguments = command
    operation = index.load(name)
    needs_a_person = operation.gives_token or any(
        (it.about.secret and it.required) or (it.about.piped and arguments.get(it.name) == "-")
        for it in operation.parameters
    )
    if needs_a_person or name in _ATTENDED:
        hint = "Write the note in prose." if name == "ask" else "Run it yourself."
        message = f"{typed} can't run unattended, so nothing in the note was run."
        raise InputError("carl.queue.unfit", message, hint)


def _refuse_more_work(note: notes.Note, command: Command) -> None:
    """Every caller may `queue.add`, so one task could leave thousands, ahead of the person's."""
    typed, name, _ = command
    if name not in ("queue.add", "queue.retry"):
        return
    with transaction() as db:
        if notes.is_task(db, note):
            message = f"A task can't run {typed}, so nothing in it was run."
            raise InputError("carl.queue.unfit", message, "Send that as a task of its own.")


def _call(sitting: Sitting, command: Command, call_id: str) -> Called:
    note, turn, (_, name, arguments) = sitting.note, sitting.context, command
    caller = Context(turn.cwd, turn.emit, tokens=(), call_id=call_id, chain=Chain(note.id))
    checks: list[gate.Check] = []
    hooks = None
    if note.identity:
        caller.tokens = (tokens.again(note.identity),)
        caller.chain = Chain(str(tokens.verify(caller.tokens[0]).session))
        sitting.keep(chain=caller.chain.id)
        # Or an agent could get round the person's hooks by leaving a note.
        hooks = Hooks(note.root, trusted=trust.is_trusted(note.root))
        checks.append(hooks.protect)
    told = {"tool": name, "arguments": arguments, "session": caller.chain.id}
    if hooks:
        hooks.before(turn, told)
    try:
        work = partial(once, note, name, _within_budget(sitting, command), checks=checks)
        called: Called = watched(work, caller, turn, stops_safely=index.load(name).stops_safely)
    finally:
        _count_cost(sitting, caller.chain.id)
    if isinstance(called.value, Spool):
        rows = [*map(json.loads, islice(called.value.lines(), MOST_ROWS))]
        called = called._replace(value=rows, whole=False)
    if hooks:
        hooks.after(turn, told | {"outcome": "ok", "result": called.value, "error": None})
    return called


def _within_budget(sitting: Sitting, command: Command) -> dict[str, Any]:
    """A command that consults a chat model of its own accord gets what is left of the cap."""
    _, name, arguments = command
    if not (cap := index.load(name).chat_cap(arguments)):
        return arguments
    left = max(sitting.cap - sitting.spent, Decimal(0)).quantize(Decimal("1e-6"), "ROUND_DOWN")
    if own := arguments.get(cap):
        left = min(left, parse_dollars(own, f"--{cap.replace('_', '-')}"))
    return arguments | {cap: f"{left:f}"}


def _count_cost(sitting: Sitting, chain: str) -> None:
    if not (chats := trace.steps(chain=chain, action="chat")):
        return
    own = {
        step.id
        for step in trace.steps(chain=chain)
        if str(step.details.get("call_id")).startswith(sitting.note.id)
    }
    amounts = (Decimal(each.details["dollars"] or 0) for each in chats if each.parent in own)
    sitting.keep(cost_usd=f"{sum(amounts, Decimal(0)):f}")


def _kept(called: Called) -> dict[str, Any]:
    if len(to_json(called.value)) > LONGEST_RESULT:
        return {"result": redact(called.value, LONGEST_RESULT), "whole": False}
    return {"result": mask_all(called.value), "whole": called.whole}


def _keep(
    sitting: Sitting, steps: list[dict[str, Any]], commands: Sequence[Command], failed_calls: int
) -> None:
    skipped = [
        {"command": typed, "operation": name, "status": "skipped"}
        for typed, name, _ in commands[len(steps) :]
    ]
    so_far = {"steps": [*steps, *skipped]}
    sitting.keep(steps=steps, result=so_far, shown={"steps": steps}, failed_calls=failed_calls)


def _said_no(sitting: Sitting, typed: str, called: Called) -> CarlError:
    """The result is whole, and is still a no."""
    found = called.value if isinstance(called.value, dict) else {}
    gate = found.get("gate") if isinstance(found.get("gate"), dict) else None
    reasons = " ".join(gate["reasons"]) if gate else (found.get("refusal") or {}).get("message", "")
    return (Refused if called.exit_code == 3 else CarlError)(
        SAID_NO,
        f"{typed} ended with status {called.exit_code}. {reasons}".strip(),
        f"`carl queue show {sitting.note.id[:8]}` has its result.",
    )
