"""Any saved conversation, made into one that every provider accepts."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from carl.llm.types import Message, Request, Tool, ToolCall
from carl_core.steps import new_id

FORMAT = 1
NOTHING = "(empty)"
NO_TOOLS = "You can't call tools here. Never pretend to: name the `carl` command to run instead."
_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")


def tidied(request: Request, model: str) -> tuple[Request, str]:
    """The request, and a digest of all of it, for `sealed`.

    Thinking is signed for one model and for all that came before it, so a message keeps its
    `native` only while none of that has changed.
    """
    tools = [vars(each) for each in request.tools]
    digest, messages = _digest(model, request.system, tools), []
    for message in request.messages:
        if message.native and message.native.get("seal") != _seal(digest, message):
            message = replace(message, native=None)
        digest = _digest(digest, message.to_dict())
        messages.append(message)
    return replace(request, system=valid(request.system), messages=[*_paired(messages)]), digest


def sealed(message: Message, digest: str, tokens: int | None, earlier: Request) -> Message:
    """A reply, with ids of its own. `tokens` is the provider's count up to its end."""
    seen, calls = {call.id for each in earlier.messages for call in each.calls}, []
    for call in message.calls:
        id = call.id if call.id and call.id not in seen else f"call_{new_id()}"
        calls.append(replace(call, id=id))
        seen.add(id)
    native = {"format": FORMAT, "tokens": tokens, **(message.native or {})}
    message = replace(message, calls=tuple(calls), native=native)
    return replace(message, native=native | {"seal": _seal(digest, message)})


def without_tools(request: Request) -> Request:
    """A template that leaves out tools would also drop, or refuse, calls and their results."""

    def plain(message: Message) -> Message:
        if message.role == "tool":
            return Message("user", f"A tool returned: {message.text}")
        if not message.calls:
            return message
        called = (f"(Called {each.name} with {each.arguments})" for each in message.calls)
        return Message("assistant", "\n".join([message.text, *called]).strip())

    system = f"{request.system}\n\n{NO_TOOLS}" if request.tools else request.system
    return Request(system, [*map(plain, request.messages)], (), request.max_tokens)


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Many chat templates refuse two messages in a row from one side."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            text = "\n\n".join(filter(None, (merged.pop().text, message.text)))
            message = replace(message, text=text)
        merged.append(message)
    return merged


def as_function(tool: Tool) -> dict[str, Any]:
    """As OpenAI's protocol and chat templates take it."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def valid(text: str) -> str:
    """A lone surrogate, as from a file's name, can't be sent."""
    return text.encode(errors="replace").decode()


def _paired(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call has a well-formed id that no other has, and is followed by one result."""
    seen: set[str] = set()
    waiting: list[tuple[str, str]] = []
    if not messages or messages[0].role == "assistant":
        yield Message("user", NOTHING)
    for message in messages:
        text = valid(message.text) if message.text.strip() else "" if message.calls else NOTHING
        if answered := next((it for it in waiting if it[0] == message.call_id), None):
            waiting.remove(answered)
            yield replace(message, text=text, call_id=answered[1])
            continue
        yield from _unanswered(waiting)
        calls = tuple(_acceptable(each, seen) for each in message.calls)
        waiting = [(old.id, new.id) for old, new in zip(message.calls, calls, strict=True)]
        role = "user" if message.role == "tool" else message.role
        yield Message(role, text, calls, native=message.native)
    yield from _unanswered(waiting)


def _unanswered(waiting: list[tuple[str, str]]) -> list[Message]:
    return [Message("tool", "No result was saved.", call_id=id, is_error=True) for _, id in waiting]


def _acceptable(call: ToolCall, seen: set[str]) -> ToolCall:
    id = call.id
    if id in seen or not _ID.fullmatch(id):
        # Derived, so that the next request has the same bytes.
        id = f"call_{_digest(id, len(seen))[:16]}"
    seen.add(id)
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"
    return ToolCall(id, name, _an_object(call.arguments))


def _an_object(arguments: str) -> str:
    """The call's result already tells the model what was wrong with any other."""
    try:
        value = json.loads(arguments)
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return "{}"
    return valid(written) if isinstance(value, dict) else "{}"


def _seal(digest: str, message: Message) -> str:
    native = {key: value for key, value in (message.native or {}).items() if key != "seal"}
    return _digest(digest, replace(message, native=native).to_dict())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
