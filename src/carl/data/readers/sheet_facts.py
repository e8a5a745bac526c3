"""What openpyxl's streaming mode doesn't tell about a sheet, read from the sheet's own XML."""

import re
from dataclasses import dataclass, field
from typing import Any
from xml.parsers import expat

_WORTH_PARSING = re.compile(rb"[<:](f[ />]|mergeCell )|hidden=")


@dataclass
class SheetFacts:
    """Rows count from 1, and columns from 0."""

    uncomputed: dict[int, list[int]] = field(default_factory=dict)
    """By row, the columns with a formula but no value, which openpyxl gives as empty cells."""
    merged_down: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """By row, each column whose cell also covers rows below, and the last of those."""
    hides_rows: bool = False

    @classmethod
    def of(cls, sheet: Any) -> "SheetFacts":
        walk = _Walk(cls())
        with sheet._get_source() as xml:
            chunks = iter(lambda: xml.read(1 << 20), b"")
            tail = b""
            for chunk in chunks:
                if _WORTH_PARSING.search(tail + chunk):
                    xml.seek(0)
                    parser = expat.ParserCreate(namespace_separator=" ")
                    parser.StartElementHandler, parser.EndElementHandler = walk.start, walk.end
                    parser.CharacterDataHandler = walk.text
                    parser.ParseFile(xml)
                    break
                tail = chunk[-16:]
        return walk.facts


class _Walk:
    def __init__(self, facts: SheetFacts) -> None:
        self.facts = facts
        self._row = self._column = 0
        self._inside = self._type = ""
        self._formula = self._valued = False

    def start(self, name: str, attributes: dict[str, str]) -> None:
        from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

        tag = self._inside = name.rpartition(" ")[2]
        if tag == "row":
            self._row, self._column = int(float(attributes.get("r", self._row + 1))), 0
            self.facts.hides_rows |= attributes.get("hidden") in ("1", "true")
        elif tag == "c":
            place = attributes.get("r")
            self._column = coordinate_to_tuple(place)[1] if place else self._column + 1
            self._type, self._formula, self._valued = attributes.get("t", ""), False, False
        elif tag == "f":
            self._formula = True
        elif tag == "is" or (tag == "v" and self._type == "str"):
            # A formula's text may rightly be empty.
            self._valued = True
        elif tag == "mergeCell":
            column, first, _, last = range_boundaries(attributes["ref"])
            if column and first and last and last > first:
                self.facts.merged_down.setdefault(first, []).append((column - 1, last))

    def text(self, _: str) -> None:
        self._valued |= self._inside == "v"

    def end(self, name: str) -> None:
        self._inside = ""
        if name.rpartition(" ")[2] == "c" and self._formula and not self._valued:
            self.facts.uncomputed.setdefault(self._row, []).append(self._column - 1)
