"""Text in Markdown, as text."""

import re
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def code(text: str) -> str:
    """For names, which lose the characters that would end the span or its table cell."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
