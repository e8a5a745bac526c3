"""xlsx. A cell is the text that its owner sees, and a record's line is its row in the sheet."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

from carl.data.readers import tables
from carl.data.readers.cells import UnknownFormat, shown
from carl.data.readers.records import Reading, Record, Records, unreadable
from carl.data.readers.sheet_facts import SheetFacts
from carl.data.rows import Drop
from carl.runtime.extras import require_extra
from carl_core.errors import CarlError

Rows = Iterator[tuple[int, list[str]]]

_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")


class _Unseen(str):
    """In place of a cell that can't be read: the reason."""


def read(raw: BinaryIO, reading: Reading) -> Records:
    require_extra("data")
    import openpyxl

    with _parsing(reading):
        book = openpyxl.load_workbook(raw, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        sheets = _choose(book.worksheets, reading)
        for sheet in sheets:
            yield from _sheet(sheet, reading, sheet.title if len(sheets) > 1 else None)


@contextmanager
def _parsing(reading: Reading) -> Iterator[None]:
    try:
        # It warns of styles and extensions that it would lose on saving, and nothing is saved.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (CarlError, MemoryError):
        raise
    except Exception as error:
        # A damaged workbook comes out of openpyxl as nearly any kind of exception.
        raise unreadable(
            f"Can't read {reading.name} as an xlsx workbook: {error}.",
            "Save it again as .xlsx or CSV. If it is an archive, unpack it and give the folder.",
        ) from error


def _choose(sheets: list[Any], reading: Reading) -> list[Any]:
    if reading.sheet not in (None, "*"):
        named = [s for s in sheets if s.title.casefold() == str(reading.sheet).casefold()]
        if not named:
            raise unreadable(
                f"{reading.name} has no sheet '{reading.sheet}'.",
                f"Its sheets are: {_titles(sheets)}.",
            )
        return named
    openings = {s: _opening(_rows(s, SheetFacts(), reading)) for s in sheets}
    filled = [sheet for sheet in sheets if openings[sheet]]
    visible = [sheet for sheet in filled if sheet.sheet_state == "visible"]
    headers = {s: openings[s][_header_at(openings[s], reading)][1] for s in visible}
    chosen = (
        [sheet for sheet in visible if tables.is_sure_header(headers[sheet], reading)]
        or [sheet for sheet in visible if any(map(reading.expects, headers[sheet]))]
        or visible
    )
    if len(chosen) > 1 and not reading.sheet:
        raise unreadable(
            f"{reading.name} has several sheets that could hold the rows: {_titles(chosen)}.",
            f"Name one, as in '{reading.name}#{chosen[0].title}', or all with '{reading.name}#*'.",
        )
    if others := [sheet for sheet in filled if sheet not in chosen]:
        reading.note(f"These sheets of {reading.name} aren't read: {_titles(others)}.")
    return chosen


def _titles(sheets: list[Any]) -> str:
    return ", ".join(sheet.title for sheet in sheets)


def _opening(rows: Rows) -> list[tuple[int, list[str]]]:
    return list(
        islice((row for row in rows if not tables.is_blank(row[1])), tables.ROWS_FOR_HEADER)
    )


def _header_at(opening: list[tuple[int, list[str]]], reading: Reading) -> int:
    return tables.find_header([cells for _, cells in opening], reading)


def _sheet(sheet: Any, reading: Reading, file: str | None) -> Records:
    with _parsing(reading):
        facts = SheetFacts.of(sheet)
    if facts.hides_rows:
        reading.note(f"Sheet {sheet.title} of {reading.name} has hidden rows, which are read too.")
    rows = _rows(sheet, facts, reading)
    if not (opening := _opening(rows)):
        return
    if at := _header_at(opening, reading):
        tables.note_title(opening[at][0], reading)
    # A note beside the table has no heading. Unlike a CSV's extra cell, it displaced nothing.
    width = len(opening[at][1])
    table = ((line, cells[:width]) for line, cells in chain(opening[at:], rows))
    for record in tables.records(table, reading):
        assert isinstance(record, Record)
        unseen = {name: cell for name, cell in record.value.items() if isinstance(cell, _Unseen)}
        if reason := next((unseen[name] for name in unseen if reading.needs(name)), None):
            yield Drop(record.line, str(reason), file)
        else:
            yield Record(record.line, record.value | dict.fromkeys(unseen), file)


def _rows(sheet: Any, facts: SheetFacts, reading: Reading) -> Rows:
    # Some programs state a size that is too small, and the rest would be lost.
    sheet.reset_dimensions()
    numbered = enumerate(sheet.iter_rows(), 1)
    merged: dict[int, tuple[int, str]] = {}
    while True:
        with _parsing(reading):
            some = [(line, list(map(_cell, row))) for line, row in islice(numbered, 64)]
        if not some:
            return
        for line, cells in some:
            for column in facts.uncomputed.get(line, ()):
                _put(
                    cells, column, _Unseen("a formula with no saved value; open and save the file")
                )
            for column, last in facts.merged_down.get(line, ()):
                merged[column] = last, cells[column] if column < len(cells) else ""
            for column, (last, text) in merged.items():
                if line <= last:
                    _put(cells, column, text)
            yield line, cells


def _put(cells: list[str], column: int, text: str) -> None:
    cells += [""] * (column + 1 - len(cells))
    cells[column] = text


def _cell(cell: Any) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return _Unseen(f"a cell that shows the error {cell.value}")
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), cell.value)
    try:
        return shown(cell.value, cell.number_format)
    except UnknownFormat:
        return _Unseen(f"a cell in the format '{cell.number_format}'; save the sheet as CSV")
