"""How large things are to a model, and how they are cut to fit."""

from collections.abc import Iterable

from carl.llm.images import usual_tokens
from carl.llm.types import Message
from carl_core.files import to_json

LONGEST_OUTPUT = 64 * 1024
BYTES_A_TOKEN = 3
"""Prose has about 4, and JSON about 3."""
FRAME_TOKENS = 8


def size(text: str) -> int:
    return len(text.encode(errors="replace"))


def estimate(messages: Iterable[Message]) -> int:
    """In tokens, for what no provider has counted yet."""
    return sum(
        FRAME_TOKENS + _size_of(each) // BYTES_A_TOKEN + sum(map(usual_tokens, each.images))
        for each in messages
    )


def _size_of(message: Message) -> int:
    calls = sum(size(call.id + call.name + call.arguments) + 24 for call in message.calls)
    return max(size(message.text) + calls, size(to_json(message.native)) if message.native else 0)


def output_limit(window: int) -> int:
    """In bytes: no one text takes more than a fifth of the window."""
    return min(LONGEST_OUTPUT, window * BYTES_A_TOKEN // 5)


def clip(text: str, limit: int, where: str = "") -> str:
    """Its head and tail, in at most `limit` bytes. `where` says how to get the rest."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    gap = f"\n[... cut from {len(data)} bytes{where} ...]\n"
    if (room := limit - size(gap)) < 3:
        return data[:limit].decode(errors="ignore")
    head, tail = data[: room - room // 3], data[-(room // 3) :]
    return head.decode(errors="ignore") + gap + tail.decode(errors="ignore")
