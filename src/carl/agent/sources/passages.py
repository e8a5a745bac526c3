"""Documents cut into passages, and the most telling of them kept within a source's cap."""

import re
import time
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from carl.agent.files.decoding import NOT_TEXT, printable
from carl.agent.files.walking import LeftOut
from carl.agent.sources import documents
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, InputError
from carl_core.redaction import mask

LENGTH = 1200
SHORTEST_BEFORE_HEADING = 200
PER_SOURCE = 4_000_000
LARGEST_TEXT_AMONG_MANY = 500_000
"""Beyond this, a repository's file is data or was generated."""
SECONDS = 120
PROSE = (".md", ".mdx", ".rst", ".txt", ".html", ".htm", *documents.RICH_SUFFIXES)
DATA = (".json", ".jsonl", ".csv", ".tsv", ".log", ".xml")
GENERATED = (".lock", "-lock.json", "-lock.yaml", ".min.js", ".min.css", ".map", ".svg")
_HEADING = re.compile(r"\n\n(?=#{1,6} )")


class Passage(NamedTuple):
    place: str
    """A file, a colon, and where in it."""
    text: str


def cut(text: str) -> Iterator[tuple[int, str]]:
    """Each with its first line's number. It ends at a heading, a paragraph, a line or a word."""
    at, line = 0, 1
    while at < len(text):
        window = text[at : at + LENGTH]
        end = len(window)
        if heading := _HEADING.search(window, SHORTEST_BEFORE_HEADING):
            end = heading.end()
        elif at + LENGTH < len(text):
            breaks = (window.rfind(each, LENGTH // 3) for each in ("\n\n", "\n", ". ", " "))
            end = next((each + 1 for each in breaks if each >= 0), LENGTH)
        piece = window[:end].lstrip("\n")
        if piece.strip():
            yield line + end - len(piece), piece.rstrip()
        at, line = at + end, line + window.count("\n", 0, end)


def size(passages: Sequence[Passage]) -> int:
    return sum(len(each.text) for each in passages)


def rank(name: str) -> tuple[int, int, str]:
    """Lowest first: the README, then prose, code, tests and data, each from the top down."""
    path = PurePosixPath(name.lower())
    kind = 1 if path.suffix in PROSE else 4 if path.suffix in DATA else 2
    if any(part.startswith(("test", ".")) for part in path.parts):
        kind = max(kind, 3)
    return 0 if path.stem == "readme" and kind < 3 else kind, len(path.parts), name


class Gathering:
    """One source. An archive comes in any order, so what matters less makes way."""

    def __init__(self, context: Context) -> None:
        self._context, self._began = context, time.monotonic()
        self._heard = self._began
        self._kept: list[tuple[tuple[int, int, str], list[Passage]]] = []
        self._size = 0
        self._notes: list[str] = []
        self.left_out = LeftOut()
        self.complete = True

    def poll(self) -> None:
        """A tool that reports nothing for long is taken to have hung."""
        self._context.poll()
        if (now := time.monotonic()) > self._heard + 5:
            self._heard = now
            self._context.emit(Event("activity", "Still reading"))

    def is_late(self) -> bool:
        self.poll()
        if late := time.monotonic() > self._began + SECONDS:
            self.stop(f"Reading was stopped after {SECONDS} s.")
        return late

    def stop(self, why: str) -> None:
        self.complete = False
        self._notes.append(why)

    def add_only(self, name: str, data: bytes) -> None:
        self._kept = [(rank(name), self._passages(name, data, self._notes, name))]

    def offer(self, name: str, length: int, read: Callable[[], bytes], shown: str) -> None:
        """One of many, so a fault in it is a note."""
        is_rich, order = name.lower().endswith(documents.RICH_SUFFIXES), rank(name)
        if name.endswith(GENERATED):
            self.left_out.add("generated", shown)
        elif length > (documents.LARGEST if is_rich else LARGEST_TEXT_AMONG_MANY):
            self.left_out.add("too large", shown)
        elif not is_rich and self._size + length > PER_SOURCE and self._is_last(order):
            self._no_room(shown)
        elif passages := self._tried(name, read, shown):
            insort(self._kept, (order, passages))
            self._size += size(passages)
            while self._size > PER_SOURCE:
                _, dropped = self._kept.pop()
                self._size -= size(dropped)
                self._no_room(dropped[0].place.rpartition(":")[0])

    def _is_last(self, order: tuple[int, int, str]) -> bool:
        return bool(self._kept) and order > self._kept[-1][0]

    def _no_room(self, name: str) -> None:
        self.complete = False
        self.left_out.add(f"beyond the {PER_SOURCE:,} characters that a source may have", name)

    def _tried(self, name: str, read: Callable[[], bytes], shown: str) -> list[Passage]:
        try:
            if not (passages := self._passages(name, read(), [], shown)) and name.endswith(".pdf"):
                self.left_out.add("having no text", shown)
        except CarlError as error:
            if not (isinstance(error, InputError) or error.code == "carl.extra.missing"):
                raise
            reasons = {NOT_TEXT: "binary", "carl.extra.missing": "needing the 'data' extra"}
            self.left_out.add(reasons.get(error.code, "unreadable"), shown)
            return []
        return passages

    def _passages(self, name: str, data: bytes, notes: list[str], shown: str) -> list[Passage]:
        found: list[Passage] = []
        room, shown = PER_SOURCE, printable(mask(shown))
        for section in documents.sections(name, data, notes):
            for number, (line, text) in enumerate(cut(section.text), 1):
                where = line if section.label is None else section.label or f"part {number}"
                if (room := room - len(text)) < 0:
                    self.stop(
                        f"A source may have {PER_SOURCE:,} characters, "
                        f"so it is cut at {shown}:{where}."
                    )
                    return found
                found.append(Passage(f"{shown}:{where}", text))
            if self.is_late():
                break
        return found

    def passages(self) -> list[Passage]:
        return [each for _, passages in self._kept for each in passages]

    def notes(self) -> list[str]:
        return [
            printable(mask(each)) for each in dict.fromkeys(self._notes + self.left_out.notes())
        ]
