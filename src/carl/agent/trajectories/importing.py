"""Trajectories from a file: whole ones, or a dataset's rows, each of which stands for one."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from carl.agent.catalogue import CALL, FIND, tool_name
from carl.agent.trajectories.trajectory import MARK, Decision, Trajectory
from carl.data.rows import Row
from carl.llm.types import Message, Tool, ToolCall
from carl.runtime import index
from carl_core.errors import InputError

_OPERATIONS = {tool_name(name): name for name in index.OPERATIONS} | {FIND.name: FIND.name}


def read(path: Path) -> list[Trajectory]:
    from carl.data.dataset import load_dataset
    from carl.data.readers import Files, Record

    source = str(path.absolute())
    first = next((each for each in Files(source) if isinstance(each, Record)), None)
    if first and MARK in first.value:
        found = []
        for each in Files(source):
            if not isinstance(each, Record):
                raise _unreadable(path, each.line, each.reason)
            try:
                found.append(Trajectory.from_dict(each.value))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise _unreadable(path, each.line, f"{type(error).__name__}: {error}") from error
        return found
    rows = [row for row in load_dataset(source, {}, lambda: None).rows if row.messages]
    if not rows:
        hint = "Give prompts with their answers, or what `carl trace export` wrote."
        raise InputError("carl.data.unreadable", f"{path.name} holds no request.", hint)
    return [_of_row(row, path) for row in rows]


def operation_of(call: ToolCall) -> str | None:
    if call.name != CALL.name:
        return _OPERATIONS.get(call.name)
    try:
        return _OPERATIONS.get(json.loads(call.arguments)["name"])
    except (ValueError, LookupError, TypeError):
        return None


def _unreadable(path: Path, line: int, reason: str) -> InputError:
    message = f"Line {line} of {path.name} is not a whole trajectory ({reason})."
    hint = "Remove the line, or write the file anew with `carl trace export --format trajectories`."
    return InputError("carl.data.unreadable", message, hint)


def _of_row(row: Row, path: Path) -> Trajectory:
    turns = [each for each in row.taught.messages if each["role"] != "system"]
    start = max(at for at, each in enumerate(turns) if each["role"] == "user")
    messages = _messages(turns)
    decisions = [
        Decision(at, call, operation_of(call), None, "error" if turn.get("weight") == 0 else "ok")
        for at, turn in enumerate(turns[start:])
        for call in messages[start + at].calls
    ]
    functions = (each.get("function") for each in row.tools or ())
    return Trajectory(
        row.id,
        "chat",
        str(path.absolute().parent),
        row.id,
        "agent:unknown",
        0,
        system="\n\n".join(it["content"] for it in row.messages if it["role"] == "system"),
        tools=tuple(
            Tool(str(it.get("name")), it.get("description") or "", it.get("parameters") or {})
            for it in functions
            if isinstance(it, dict)
        ),
        history=messages[:start],
        messages=messages[start:],
        decisions=tuple(decisions),
        succeeded=True if turns[-1]["role"] == "assistant" else None,
    )


def _messages(turns: Sequence[dict[str, Any]]) -> tuple[Message, ...]:
    """Calls are given ids anew, since a dataset need have none and a provider demands them."""
    messages: list[Message] = []
    unanswered: Iterator[ToolCall] = iter(())
    for at, turn in enumerate(turns):
        functions = [each["function"] for each in turn.get("tool_calls") or ()]
        calls = tuple(
            ToolCall(f"call_{at}_{n}", it["name"], json.dumps(it["arguments"], ensure_ascii=False))
            for n, it in enumerate(functions)
        )
        if turn["role"] != "tool":
            unanswered = iter(calls)
            messages.append(Message(turn["role"], turn["content"], calls))
        else:
            id = next((each.id for each in unanswered), f"call_{at}")
            messages.append(Message("tool", turn["content"], call_id=id))
    return tuple(messages)
