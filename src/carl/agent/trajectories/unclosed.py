"""Turns that no step closes: an earlier version took them, or their process was killed."""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from carl.agent.loop import INTERRUPTED, NO_REPLY
from carl.agent.sessions import Session
from carl.agent.trajectories import blame
from carl.agent.trajectories.closings import Closing, Made, id_of
from carl.agent.trajectories.importing import operation_of
from carl.llm.types import Message


def turns_of(session: Session, closed: Sequence[Closing]) -> list[Closing]:
    """Going by the log alone, which has neither their times nor their system text."""
    record, transcript = session.record, session.transcript
    known = {each.messages[0] for each in closed if each.messages}
    starts = [at for at, each in enumerate(transcript) if each.role == "user"]
    found = []
    for start, end in pairwise([*starts, len(transcript)]):
        if start in known:
            continue
        calls = [*_calls(transcript, start, end, record.created)]
        succeeded, ending = blame.verdict(_stop(transcript[start:end]), calls)
        found.append(
            Closing(
                id_of(record.id, start),
                record.id,
                "agent:carl",
                "chat",
                Path(record.project).as_uri(),
                record.id,
                record.created,
                record.created,
                calls,
                succeeded,
                ending,
                (start, end),
                record.model,
            )
        )
    return found


def _stop(messages: Sequence[Message]) -> str | None:
    # Calls that were left open are answered when the next turn begins, so it then ends with one.
    last = messages[-1]
    if last.role != "assistant" or last.calls or last.text.endswith(INTERRUPTED):
        return None
    return "empty" if last.text == NO_REPLY else "done"


def _calls(transcript: Sequence[Message], start: int, end: int, time: float) -> Iterator[Made]:
    for asked in range(start, end):
        for at, call in zip(range(asked + 1, end), transcript[asked].calls, strict=False):
            if not transcript[at].is_error:
                yield Made(at, operation_of(call), None, "ok", None, time)
            elif code := _code(transcript[at].text):
                yield Made(at, operation_of(call), None, "error", code, time)


def _code(result: str) -> str | None:
    """None for a call that was never run, whose result is a sentence."""
    try:
        return str(json.JSONDecoder().raw_decode(result)[0]["error"]["code"])
    except (ValueError, LookupError, TypeError):
        return None
