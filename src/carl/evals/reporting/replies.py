"""One reply, coloured token by token by phi."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from carl.evals.reporting.markup import LONGEST, Html, counted, cut, join, own, tag
from carl.evals.reporting.reading import Line, number
from carl_core.redaction import MASK, longest_spelling, redact, spans

EDGES = (0.6, 0.75, 0.9)
"""Between the colours, as in `carl infer --phi`."""
MOST_TOKENS = 300
MOST_MESSAGES = 12
MESSAGE_LENGTH = 600


def legend(*, each_token: bool) -> Html:
    names = [f"under {EDGES[0]}", *(f"from {edge}" for edge in EDGES)]
    swatches = (tag(f"span.p{band}", name) for band, name in enumerate(names))
    switch = Html('<input type="checkbox" id="values">')
    return tag(
        "div.legend",
        tag("span", "Phi, from unsure to sure: ", tag("span.swatches", swatches)),
        tag("label", switch, " Show each token's value") if each_token else None,
    )


def reply(line: Line) -> Iterator[Html]:
    pieces, phis = line.get("pieces"), line.get("phis")
    if isinstance(pieces, list) and isinstance(phis, list) and len(pieces) == len(phis) > 0:
        yield tag("div.reply", _tokens([*map(str, pieces)], phis), dir="auto")
    elif (completion := line.get("completion")) is not None:
        phi = number(line.get("phi"))
        whole = tag("span" if phi is None else f"span.whole.p{_band(phi)}", cut(completion))
        yield tag("div.reply", whole if completion else tag("i", "empty"), dir="auto")
    if isinstance(messages := line.get("transcript"), list) and messages:
        yield _episode(messages)
    if line.get("error"):
        yield tag("p.note", "The scorer failed: ", own(line["error"]))
    if details := line.get("details"):
        yield tag("details", tag("summary", "The scorer's details"), tag("pre", _json(details)))


def _tokens(pieces: Sequence[str], phis: Sequence[Any]) -> Iterator[Html]:
    """A secret is spread over several tokens, so it is looked for in all of them together."""
    secrets = spans("".join(pieces)[: LONGEST + max(longest_spelling(), 4096)])
    start = 0
    for count, (piece, stored) in enumerate(zip(pieces, phis, strict=True)):
        if count == MOST_TOKENS or start >= LONGEST:
            yield tag("i", f" … and {counted(len(pieces) - count, 'more token')}")
            return
        end = start + len(piece)
        hiding = [(low, high) for low, high in secrets if low < end and start < high]
        if hiding:
            lead, tail = piece[: max(0, hiding[0][0] - start)], piece[hiding[-1][1] - start :]
            yield join(lead, MASK * sum(low >= start for low, _ in hiding), tail[:LONGEST])
        elif (phi := number(stored)) is None:
            yield join(piece[: LONGEST - start])
        elif piece:
            shown = piece[: LONGEST - start].replace("\r\n", "\n").replace("\n", "↵\n")
            yield tag(f"span.p{_band(phi)}", shown, title=f"{phi:.2f}")
        start = end


def _band(phi: float) -> int:
    return sum(phi >= edge for edge in EDGES)


def _episode(messages: Sequence[Any]) -> Html:
    items = []
    for message in messages[:MOST_MESSAGES]:
        parts = message if isinstance(message, dict) else {"content": message}
        said = parts.get("content") or ""
        said = said if isinstance(said, str) else _json(said)
        if calls := parts.get("tool_calls"):
            said = f"{said} {json.dumps(redact(calls), ensure_ascii=False)}".strip()
        role = tag("b", own(parts.get("role", ""), 40))
        items.append(tag("li", role, " ", own(said, MESSAGE_LENGTH)))
    if (more := len(messages) - MOST_MESSAGES) > 0:
        items.append(tag("li", tag("i", f"and {counted(more, 'more message')}")))
    title = f"The episode, {counted(len(messages), 'message')}"
    return tag("details", tag("summary", title), tag("ol.episode", items))


def _json(value: object) -> str:
    return cut(json.dumps(redact(value, LONGEST), ensure_ascii=False, indent=1))
