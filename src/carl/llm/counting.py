"""Tokens that no provider has counted yet."""

import json
from collections.abc import Sequence
from dataclasses import replace

from carl.llm.backend import Call
from carl.llm.types import Message, Request, Usage

USUAL_BYTES = 3
"""For each token. Prose has more, so an estimate from this runs high."""
FRAMING, TOOLS_PREAMBLE = 32, 1024
"""The most tokens that a provider adds round a message, and to explain tools."""


def most_input(request: Request) -> int:
    """No tokenizer makes more tokens than there are bytes."""
    counted, rest, framing = _parts(request)
    return counted + rest + framing


def usage_of(request: Request, call: Call) -> Usage:
    """What the provider reported, with a guess at the rest. Under a cap, the guess is a bound."""
    if not call.billable:
        return Usage()
    if call.usage and call.usage_is_final:
        return call.usage
    counted, rest, _ = _parts(request)
    input = most_input(request) if call.capped else counted + rest // USUAL_BYTES
    # Thinking is paid for and may never be shown, so only the limit bounds the output.
    output = request.max_tokens if call.capped else -(-call.written // USUAL_BYTES)
    usage = call.usage or Usage(input)
    return replace(usage, output_tokens=max(usage.output_tokens, min(output, request.max_tokens)))


def tools_were_dropped(request: Request, usage: Usage) -> bool:
    """Whether the server counted too few tokens to have shown the model its tools."""
    tools, rest = _tools_size(request), _size(request.system) + _messages_size(request.messages)
    return tools > max(rest, 2000) and usage.total - usage.output_tokens < (tools + rest) / 9


def _parts(request: Request) -> tuple[int, int, int]:
    """Tokens that the provider has counted before, the bytes of what is new, and its framing."""
    messages = request.messages
    for at in reversed(range(len(messages))):
        if counted := (messages[at].native or {}).get("tokens"):
            # That reply is in both, as it may be written out otherwise than it was generated.
            return counted, _messages_size(messages[at:]), FRAMING * len(messages[at:])
    size = _size(request.system) + _tools_size(request) + _messages_size(messages)
    return 0, size, FRAMING * (len(messages) + 1) + TOOLS_PREAMBLE * bool(request.tools)


def _tools_size(request: Request) -> int:
    return sum(_size(vars(each)) for each in request.tools)


def _messages_size(messages: Sequence[Message]) -> int:
    return sum(_size(each.to_dict()) for each in messages)


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
