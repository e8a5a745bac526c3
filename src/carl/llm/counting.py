"""Tokens that no provider has counted yet, or has counted past belief."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from carl.llm import images
from carl.llm.backend import Call
from carl.llm.types import COMPUTER, Image, Message, Request, Usage

USUAL_BYTES = 3
"""For each token. Prose has more, so an estimate from this runs high."""
MOST_CHARACTERS, MOST_BYTES = 10, 16
"""For each token, on average. A count that implies more is not believed."""
FRAMING, TOOLS_PREAMBLE = 32, 1024
"""The most tokens that a provider adds round a message, and to explain tools."""
TOOLSET = 8192
"""Allowed for Anthropic's computer toolset, whose definition is added at their end."""


def most_input(request: Request) -> int:
    """No tokenizer makes more tokens than there are bytes."""
    counted, rest, framing = _parts(request)
    return counted + rest + framing + _of_new_images(request, images.most_tokens)


def is_counted(request: Request, call: Call) -> bool:
    """Whether the provider gave a final count that could be true."""
    if not (call.usage and call.usage_is_final and _input_is_credible(request, call)):
        return False
    return call.usage.output_tokens * MOST_BYTES >= call.written


def usage_of(request: Request, call: Call) -> Usage:
    """What the provider reported, with a guess at the rest."""
    if not call.billable:
        return Usage()
    usage = call.usage or Usage()
    if is_counted(request, call):
        return usage
    # Nobody knows how far a reply got that broke off, so under a cap the guess is a bound.
    at_worst = call.capped and not call.finished
    if not _input_is_credible(request, call):
        counted, rest, _ = _parts(request)
        usual = counted + rest // USUAL_BYTES + _of_new_images(request, images.usual_tokens)
        input = most_input(request) if at_worst else usual
        usage = replace(usage, input_tokens=usage.input_tokens + max(input - _input(usage), 0))
    # Thinking is paid for and may never be shown, so only the limit bounds the output.
    output = request.max_tokens if at_worst else -(-call.written // USUAL_BYTES)
    return replace(usage, output_tokens=max(usage.output_tokens, min(output, request.max_tokens)))


def tools_were_dropped(request: Request, usage: Usage) -> bool:
    """Whether the server counted too few tokens to have shown the model its tools."""
    tools, rest = _tools_size(request), _size(request.system) + _messages_size(request.messages)
    return tools > max(rest, 2000) and _input(usage) < (tools + rest) / 9


def _input(usage: Usage) -> int:
    return usage.total - usage.output_tokens


def _input_is_credible(request: Request, call: Call) -> bool:
    texts = [request.system, *(each.text for each in request.messages)]
    texts += [made.arguments for each in request.messages for made in each.calls]
    # A run of spaces or dashes may really be one token.
    size = sum(len(re.sub(r"([\W_])\1+", r"\1", each)) for each in texts)
    size += _tools_size(request) * call.shows_tools
    return _input(call.usage or Usage()) > size // MOST_CHARACTERS


def _parts(request: Request) -> tuple[int, int, int]:
    """Tokens that the provider has counted before, the bytes of what is new, and its framing."""
    messages = request.messages
    for at in reversed(range(len(messages))):
        if counted := (messages[at].native or {}).get("tokens"):
            # That reply is in both, as it may be written out otherwise than it was generated.
            return counted, _messages_size(messages[at:]), FRAMING * len(messages[at:])
    size = _size(request.system) + _tools_size(request) + _messages_size(messages)
    added = TOOLS_PREAMBLE * bool(request.tools)
    added += TOOLSET * any(each.name == COMPUTER for each in request.tools)
    return 0, size, FRAMING * (len(messages) + 1) + added


def _of_new_images(request: Request, tokens: Callable[[Image], int]) -> int:
    new = takewhile(lambda it: not (it.native or {}).get("tokens"), reversed(request.messages))
    return sum(tokens(image) for each in new for image in each.images)


def _tools_size(request: Request) -> int:
    return sum(_size(vars(each)) for each in request.tools)


def _messages_size(messages: Sequence[Message]) -> int:
    return sum(_size(each.to_dict()) for each in messages)


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
