"""A range of a handle's bytes, as a result."""

import base64
from typing import Any

from carl.handles.data import masking
from carl.handles.data.content import LONGEST_READ, PREVIEW, Content, too_much
from carl.handles.data.ranges import character_start
from carl.runtime.operation import Context, Event
from carl_core.files import to_json

SHOWN_TO_A_MODEL = 64 * 1024
"""Of the whole result, as JSON."""

Result = dict[str, Any]


def excerpt(context: Context, content: Content, start: int, end: int, form: str) -> Result:
    """An agent gets the head and the tail of a long range. The rest stays behind the handle."""
    start, end = min(start, content.size), min(end, content.size)
    if end - start > LONGEST_READ:
        raise too_much("That is more than one read holds", "Take it in parts, or write it out.")
    if not context.principal.is_agent:
        return _result(content, form, [(start, end)], mask=False)
    masking.refuse_packed_secrets(content)
    shown = min(end - start, SHOWN_TO_A_MODEL)
    while True:
        ends = [(start, start + shown // 2), (end - shown // 2, end)]
        result = _result(content, form, [(start, end)] if shown == end - start else ends, mask=True)
        if (shown := _what_fits(result, shown)) < 0:
            return result


def preview(context: Context, content: Content, start: int, end: int, form: str) -> Result:
    """As much from the start of the range as a preview holds. `end` says where to go on."""
    agent, start = context.principal.is_agent, min(start, content.size)
    if agent:
        masking.refuse_packed_secrets(content)
    shown = min(min(end, content.size) - start, PREVIEW)
    while True:
        stop = start + shown
        if form == "text":
            stop = max(character_start(content, stop, forward=False), start)
        result = _result(content, form, [(start, stop)], mask=agent)
        if not agent or (shown := _what_fits(result, shown)) < 0:
            break
    if stop < min(end, content.size):
        context.emit(
            Event("info", f"A preview of {content.size:,} bytes. Go on with --start {stop}.")
        )
    return result


def _what_fits(result: Result, shown: int) -> int:
    """Fewer bytes to try, or -1 if it fits. Escapes and masks can make text much longer."""
    size = len(to_json(result))
    return -1 if size <= SHOWN_TO_A_MODEL else int(shown * SHOWN_TO_A_MODEL / size * 0.99)


def _result(content: Content, form: str, ranges: list[tuple[int, int]], *, mask: bool) -> Result:
    if form == "text":
        # Both ends move the same way, so ranges that meet lose and repeat nothing.
        ranges = [(character_start(content, a), character_start(content, b)) for a, b in ranges]
    pieces = [masking.masked(content, *at) if mask else (content.read(*at), 0) for at in ranges]
    shown = [
        data.decode(errors="replace") if form == "text" else base64.b64encode(data).decode()
        for data, _ in pieces
    ]
    cut = len(ranges) == 2
    return {
        "handle": content.handle.ref,
        "format": form,
        "size": content.size,
        "start": ranges[0][0],
        "end": ranges[-1][1],
        "content": shown[0],
        "omitted": {"start": ranges[0][1], "end": ranges[1][0]} if cut else None,
        "tail": shown[1] if cut else None,
        "masked": sum(count for _, count in pieces),
        "lossy": form == "text"
        and any(text.encode() != data for text, (data, _) in zip(shown, pieces, strict=True)),
    }
