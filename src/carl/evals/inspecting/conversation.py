"""Inspect's messages as a chat template takes them, and a completion as Inspect's reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    Logprob,
    Logprobs,
    StopReason,
)
from inspect_ai.model._call_tools import parse_tool_call
from inspect_ai.tool import ToolInfo

from carl.data.rows import Message
from carl.engine.types import Completion, Unrenderable
from carl.evals.inspecting.batching import Wish
from carl.llm import markup
from carl.llm.history import as_function
from carl.llm.types import Tool, ToolCall

if TYPE_CHECKING:
    from carl.engine.chat import Chat


def turns_of(messages: Sequence[ChatMessage]) -> list[Message]:
    turns: list[Message] = []
    ids: dict[str | None, str] = {}
    for message in messages:
        turn: Message = {"role": message.role, "content": message.text}
        if message.role == "tool":
            turn |= {"tool_call_id": ids.get(message.tool_call_id), "name": message.function}
            if message.error:
                turn["content"] = f"Error: {message.error.message}"
        for call in (message.role == "assistant" and message.tool_calls) or ():
            # Mistral's templates take only ids of nine letters and digits.
            ids[call.id] = f"{len(ids):09}"
            function = {"name": call.function, "arguments": call.arguments}
            made = {"id": ids[call.id], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(made)
        turns.append(turn)
    return turns


def check_is_text(messages: Sequence[ChatMessage]) -> None:
    for message in messages:
        for part in () if isinstance(message.content, str) else message.content:
            if part.type not in ("text", "reasoning"):
                raise Unrenderable(f"{part.type} content, and the engine takes only text")


def tools_of(tools: Sequence[ToolInfo]) -> list[Tool]:
    return [
        Tool(each.name, each.description, each.parameters.model_dump(exclude_none=True))
        for each in tools
    ]


def why_no_tools(chat: "Chat") -> str | None:
    """Whatever the template writes for a call is what the model was taught to write."""
    probe = Tool(
        "probe", "Does nothing.", {"type": "object", "properties": {"a": {"type": "string"}}}
    )
    function = {"name": probe.name, "arguments": {"a": "b"}}
    call = {"id": "0" * 9, "type": "function", "function": function}
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        chat.prompt(turns, [as_function(probe)])
        example = chat.turn(turns, [as_function(probe)])
    except Unrenderable:
        return "its chat template has no place for tools"
    written = chat.verbatim(example.tokens[example.targets[0] : -1])
    if markup.parse(written, [probe])[1] != (ToolCall("", probe.name, '{"a": "b"}'),):
        return "it writes calls in a form that CARL can't read"
    return None


def choice_of(
    completion: Completion, wish: Wish, tools: Sequence[ToolInfo], chat: "Chat", reply_id: str
) -> ChatCompletionChoice:
    tokens = completion.tokens
    said = tokens[:-1] if tokens[-1] in chat.stop_ids else tokens
    raw = chat.verbatim(said) if tools else chat.text(tokens)
    for stop in wish.stops:
        raw = raw.partition(stop)[0]
    # A template may open the model's thinking for it.
    raw = markup.THINK * chat.verbatim(wish.prompt[-8:]).rstrip().endswith(markup.THINK) + raw
    text, made = markup.parse(raw, tools_of(tools))
    content: Any = text if tools else raw
    if raw.lstrip().startswith(markup.THINK):
        thought = raw.lstrip().removeprefix(markup.THINK).partition(markup.THOUGHT)[0]
        content = [ContentReasoning(reasoning=thought.strip()), ContentText(text=text)]
    calls = [
        parse_tool_call(f"{reply_id}-{at}", call.name, call.arguments, list(tools))
        for at, call in enumerate(made)
    ]
    reason: StopReason = "tool_calls" if calls else "stop"
    if not completion.stopped:
        reason = "max_tokens" if len(tokens) == wish.max_new_tokens else "model_length"
    message = ChatMessageAssistant(content=content, tool_calls=calls or None, source="generate")
    return ChatCompletionChoice(message=message, stop_reason=reason)


def logprobs_of(completion: Completion, chat: "Chat") -> Logprobs:
    both = zip(chat.pieces(completion.tokens), completion.logprobs, strict=True)
    return Logprobs(content=[Logprob(token=piece, logprob=value) for piece, value in both])
