"""What views are made of. Everything is a `Text`, so nothing in it is ever read as markup."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from carl.cli.terminal import safe

Parts = Iterator[RenderableType]
Arguments = Mapping[str, Any]
View = Callable[[Any, Arguments], Parts]

COLOURS = {
    "better": "green",
    "completed": "green",
    "ok": "green",
    "allow": "green",
    "approved": "green",
    "active": "green",
    "denied": "red",
    "deny": "red",
    "rejected": "red",
    "error": "red",
    "running": "cyan",
    "processing": "cyan",
    "done": "green",
    "worse": "red",
    "failed": "red",
    "gate_failed": "red",
}
_BREAKS = {ord(each): each.encode("unicode_escape").decode() for each in "\n\t\u2028\u2029"}


def text(value: object, style: str = "") -> Text:
    return Text(safe(str(value)), style)


def line(value: object, style: str = "") -> Text:
    """On one line, so that an agent's text can't pass for another part of the record."""
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text(shown.translate(_BREAKS), style)


def word(state: str) -> Text:
    return text(state, f"bold {COLOURS.get(state, 'yellow')}")


def field(label: str, *values: Text | str) -> Text:
    parts = [text(value) if isinstance(value, str) else value for value in values]
    return Text.assemble((f"{label:<10}", "dim"), *parts)


def paragraph(label: str, prose: Text) -> RenderableType:
    """A field that may be longer than a line. It breaks between words, and keeps its margin."""
    from rich.table import Table

    grid = Table.grid()
    grid.add_column(width=10, style="dim")
    grid.add_column(overflow="fold")
    grid.add_row(text(label), prose)
    return grid


def columns(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Parts:
    """A table that is never squeezed, so that each row is one line and each id can be copied."""
    cells = [[text(heading, "dim") for heading in headings]]
    cells += [[cell if isinstance(cell, Text) else line(cell) for cell in row] for row in rows]
    widths = [min(40, max(cell.cell_len for cell in column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            Text.assemble(cell, " " * (width - cell.cell_len))
            for cell, width in zip(row, widths, strict=True)
        )
        yield Text("  ").join(padded)


def warnings(result: dict[str, Any]) -> Parts:
    for warning in result["warnings"]:
        yield paragraph("Warning", text(warning["message"], "yellow"))
