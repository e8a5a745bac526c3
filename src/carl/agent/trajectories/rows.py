"""Trajectories as rows to train on, in the form that `carl data convert` writes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from carl.agent.loop import INTERRUPTED, NO_REPLY
from carl.agent.trajectories.trajectory import Trajectory
from carl.data.rows import MODEL_WRITTEN
from carl.llm import images
from carl.llm.types import Message, ToolCall
from carl_core.hashing import hash_value

Row = dict[str, Any]
ABOUT_A_ROW = ("id", "written_by", MODEL_WRITTEN)


@dataclass
class Writing:
    marked: bool = False
    """With the mark that keeps a row from ever being held out."""
    left_out: Counter[str] = field(default_factory=Counter)

    def row(self, of: Trajectory, place: object, **parts: Any) -> Row:
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in of.tools
        ]
        writer = {"format": 1, "by": of.actor, "session": of.session, "model": of.model}
        return (
            {"id": f"{of.id}.{place}", **parts}
            | ({"tools": tools} if tools else {})
            | {MODEL_WRITTEN if self.marked else "written_by": writer}
        )

    def distinct(self, rows: Iterable[Row]) -> Iterator[Row]:
        seen = set[str]()
        for row in rows:
            if (key := gist(row)) in seen:
                self.left_out["the same as an earlier row"] += 1
            else:
                seen.add(key)
                yield row


def gist(row: Row) -> str:
    return hash_value({key: value for key, value in row.items() if key not in ABOUT_A_ROW})


def sft(found: Iterable[Trajectory], writing: Writing) -> Iterator[Row]:
    for each in found:
        if not each.messages:
            writing.left_out["no model took part"] += 1
        elif not each.succeeded:
            unjudged = each.succeeded is None
            writing.left_out["it was cut off or not judged" if unjudged else "it failed"] += 1
        else:
            if _saw_an_image(each, len(each.messages) - 1):
                writing.left_out["replies that follow an image"] += 1
            yield from _lessons(each, writing)


def _lessons(it: Trajectory, writing: Writing) -> Iterator[Row]:
    """One row, and one more after each compaction, since what the model saw changed there."""
    for start, end in pairwise([0, *sorted(it.compactions), len(it.messages)]):
        if good := [at for at in range(start, end) if is_good(it, at)]:
            said = [*it.sent_before(good[-1]), it.messages[good[-1]]]
            taught = {len(said) - 1 - (good[-1] - at) for at in good}
            yield writing.row(it, start, messages=turns(it.system, said, taught))


def is_good(it: Trajectory, at: int) -> bool:
    """Whether it is a reply to learn."""
    message = it.messages[at]
    if message.role != "assistant" or not is_whole(message) or _saw_an_image(it, at):
        return False
    if message.calls:
        return all(each.outcome == "ok" for each in it.decisions_of(at))
    # Before the end, one with no call is a worker's that had to be told to go on.
    return at == len(it.messages) - 1


def _saw_an_image(it: Trajectory, at: int) -> bool:
    """A row has only text, so such a reply would teach a model to make up what it sees."""
    return any(each.images or images.NOT_KEPT in each.text for each in it.sent_before(at))


def is_whole(reply: Message) -> bool:
    """Whether a chat template can show it as the model wrote it."""
    stands_in = reply.text == NO_REPLY or reply.text.endswith(INTERRUPTED)
    return not stands_in and all(arguments_of(each) is not None for each in reply.calls)


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    try:
        given = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return given if isinstance(given, dict) else None


def turns(system: str, messages: Sequence[Message], taught: Iterable[int] = ()) -> list[Row]:
    """Other replies have weight 0. A call that isn't JSON is left out, with its result."""
    found: list[Row] = [{"role": "system", "content": system}] if system else []
    # Numbered anew, so that the same work gives the same row.
    made, taught = 0, set(taught)
    unanswered: list[str | None] = []
    for at, message in enumerate(messages):
        turn: Row = {"role": message.role, "content": message.text}
        if message.role == "tool":
            if unanswered and (id := unanswered.pop(0)):
                found.append(turn | {"tool_call_id": id})
            continue
        unanswered = []
        for call in message.calls:
            if (arguments := arguments_of(call)) is None:
                unanswered.append(None)
                continue
            unanswered.append(f"call{(made := made + 1):05}")
            function = {"name": call.name, "arguments": arguments}
            called = {"id": unanswered[-1], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(called)
        if message.role == "assistant" and at not in taught:
            turn["weight"] = 0
        if message.text.strip() or "tool_calls" in turn:
            found.append(turn)
    return found
