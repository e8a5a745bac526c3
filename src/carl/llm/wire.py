"""A reply's body as JSON events. The SDKs' readers hide `[DONE]`, and skip a body of plain JSON."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import httpx2

from carl.llm import faults
from carl.llm.choosing import Choice

Json = dict[str, Any]
DONE: Json = {"type": "message_stop"}
"""Stands for `[DONE]`. It is also how Anthropic's protocol ends."""


def events(
    choice: Choice, response: httpx2.Response, as_events: Callable[[Json], Iterable[Json]]
) -> Iterator[Json]:
    """`as_events` takes apart the reply of a server that ignored `stream`."""
    pieces = response.iter_bytes()
    # By its first byte, as proxies give either kind of body the other's content type.
    first = next(filter(None, (each.lstrip() for each in pieces)), b"")
    if first.startswith(b"<"):
        raise faults.unreadable(choice, "it sent a web page")
    if first.startswith(b"{"):
        yield from as_events(_checked(choice, json.loads(first + b"".join(pieces))))
        yield DONE
        return
    headers, content = {"content-type": "text/event-stream"}, _ended(chain([first], pieces))
    stream = httpx2.Response(200, headers=headers, content=content, request=response.request)
    for event in httpx2.EventSource(stream, max_event_size=None):
        if event.data.startswith("[DONE]"):
            yield DONE
            return
        if event.event == "error" and not event.data.startswith("{"):
            raise faults.in_stream(choice, event.data)
        if event.data.strip() and event.event != "ping":
            yield _checked(choice, {"type": event.event, **json.loads(event.data)})


def count(value: object) -> int:
    """Of tokens. What is no count is 0, and so gets estimated."""
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < 10**9 else 0


def _checked(choice: Choice, event: Json) -> Json:
    if event.get("error") or event.get("type") == "error":
        raise faults.in_stream(choice, event)
    return event


def _ended(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Some servers leave out the blank line after `[DONE]`."""
    tail = b""
    for piece in pieces:
        tail = (tail + piece)[-32:]
        yield piece
    if tail.rstrip().endswith((b"data: [DONE]", b"data:[DONE]")):
        yield b"\n\n"
