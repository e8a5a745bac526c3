"""A row on its way through a recipe. Removed rows travel on too, so lineage keeps their order."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from carl.data.curation.schema import Part
from carl.data.rows import Message, Row
from carl.runtime.operation import Context


@dataclass(slots=True)
class Item:
    number: int
    """Its place in the input, from 1."""
    file: str
    line: int
    id_before: str | None
    row: Row | None
    """None once it is removed."""
    removal: dict[str, Any] = field(default_factory=dict)
    redactions: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Stage:
    """One step at work, and its account."""

    number: int
    name: str
    context: Context
    reasons: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)

    def remove(self, item: Item, reason: str, **details: Any) -> None:
        """`reason` is worded alike for rows of a kind, and never quotes the row."""
        self.reasons[reason] += 1
        item.row = None
        item.removal = {"step": self.name, "step_number": self.number, "reason": reason, **details}

    def note(self, item: Item, note: str) -> None:
        self.notes[note] += 1
        item.notes.append(note)


Flow = Callable[[Iterable[Item]], Iterator[Item]]


def row_by_row(visit: Callable[[Item, Row], None]) -> Flow:
    def flow(items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if item.row is not None:
                visit(item, item.row)
            yield item

    return flow


def after_all(items: Iterable[Item], context: Context) -> Iterator[Item]:
    """The same items, but only once the last has arrived. They wait in a file with no name."""
    with tempfile.TemporaryFile() as file:
        count = 0
        for item in items:
            pickle.dump(item, file)
            count += 1
        file.seek(0)
        for _ in range(count):
            context.poll()
            yield pickle.load(file)


def said(turn: Message) -> str:
    """A turn's text, with the names and arguments of the tools that it calls."""
    calls = turn.get("tool_calls")
    if not isinstance(calls, list):
        return str(turn["content"])
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return "\n".join(filter(None, [turn["content"], *map(str, functions)]))


def texts(row: Row, part: Part) -> list[str]:
    """What a filter looks at, a turn at a time. A document is every part but the system's."""
    if row.text is not None:
        return [] if part == "system" else [row.text]
    turns = [*row.messages, *row.chosen, *row.rejected]
    if part == "all":
        return [said(turn) for turn in turns if turn["role"] != "system"]
    role = {"prompt": "user", "reply": "assistant", "system": "system"}[part]
    return [said(turn) for turn in turns if turn["role"] == role]
