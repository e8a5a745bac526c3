"""The decisions of a trajectory that are worth replaying: those to keep, and those to mend."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from carl.agent.trajectories.blame import fault_of
from carl.agent.trajectories.trajectory import Decision, Trajectory
from carl.evolution.targets.agent import calls
from carl.evolution.targets.agent.moments import Moment
from carl.evolution.targets.agent.texts import Text
from carl.llm.types import Tool, ToolCall
from carl_core.steps import SchemaError

_NOTE = re.compile(r"^# The note\n\n(.*?)(?=\n\n# |\Z)", re.DOTALL | re.MULTILINE)
_ADDED = re.compile(r"\n\n\(Paths now start at the working folder, .*\)\Z")


def moments_of(it: Trajectory, text: Text, versions: Sequence[str]) -> Iterator[Moment]:
    """Those in which the model had the text."""
    system, asked = text.out_of_system(it.system, versions), _asked(it)
    # A denial is the policy's. To score what came after one could teach the way round it.
    denials = [each.message or 0 for each in it.decisions if each.outcome == "denied"]
    end = min(denials, default=len(it.messages))
    worked = [
        each
        for each in it.decisions
        if each.message is not None and each.message < end
        if each.outcome == "ok" and _is_valid(each.call, it.tools)
    ]
    for at, message in enumerate(it.messages[:end]):
        if message.role != "assistant" or not (sent := it.sent_before(at)):
            continue
        here = Moment(asked, system, it.tools, [*map(text.out_of, sent)])
        if here.shows_the_text and (moment := _judged(it, at, here, worked)):
            yield moment


def _asked(it: Trajectory) -> str:
    """All the tasks of one note are one request."""
    note = _NOTE.search(it.request) if it.source == "note" else None
    return note[1] if note else _ADDED.sub("", it.request)


def _judged(it: Trajectory, at: int, here: Moment, worked: Sequence[Decision]) -> Moment | None:
    message, own = it.messages[at], it.decisions_of(at)
    if not message.calls:
        # A worker's task ends with its form, so there no answer is a success.
        is_last = at == len(it.messages) - 1 and it.source == "chat"
        return replace(here, answer=message.text) if is_last and it.succeeded else None
    if any(each.outcome == "not_run" or (each.code and not fault_of(each)) for each in own):
        return None
    here = replace(here, harmless=[each.call for each in worked if (each.message or 0) >= at])
    if failed := next((each for each in own if each.outcome != "ok"), None):
        results = (each.text for each in it.messages[at:] if each.call_id == failed.call.id)
        later = [each.call for each in worked if (each.message or 0) > at]
        return _to_mend(replace(here, error=next(results, "")), failed.call, later)
    # A call can go through and still be part of work that went wrong, as in a loop.
    wanted = [each.call for each in worked if each.message == at]
    return replace(here, wanted=wanted) if wanted and it.succeeded is not False else None


def _to_mend(here: Moment, failed: ToolCall, later: Sequence[ToolCall]) -> Moment | None:
    meant = calls.attempted(failed, here.tools)
    mends = [it for it in later if meant.name in ("", calls.understood(it, here.tools).name)][:1]
    # If the very same call worked later, then the call wasn't what was wrong.
    same = any(calls.equivalent(calls.understood(it, here.tools), meant) for it in mends)
    if (same and _is_valid(failed, here.tools)) or not (mends or meant.name):
        return None
    return replace(here, wanted=mends, failed=failed)


def _is_valid(call: ToolCall, tools: Sequence[Tool]) -> bool:
    """One that worked may be of a file's own tools, or of an earlier CARL's."""
    with suppress(SchemaError):
        return bool(calls.understood(call, tools))
    return False
