"""CSV and TSV."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from carl.data.readers import tables
from carl.data.readers.records import MAX_ROW_BYTES, Reading, Records, unreadable
from carl.data.readers.streams import lines

_DECLARED = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class Line(NamedTuple):
    number: int
    text: str
    delimiter: str
    cells: list[str]


def opening_lines(file: TextIO, reading: Reading, usual: str) -> list[Line]:
    """The first filled lines, each parted by whichever delimiter gives it the most cells."""
    csv.field_size_limit(MAX_ROW_BYTES)
    marks = usual + "\t;,|"
    found: list[Line] = []
    for number, text in enumerate(lines(file, reading.name), 1):
        if not found and (declared := _DECLARED.fullmatch(text)):
            marks = declared[1]
            continue
        splits = {mark: next(csv.reader([text[:10_000]], delimiter=mark), []) for mark in marks}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        if not tables.is_blank(splits[delimiter]):
            found.append(Line(number, text, delimiter, splits[delimiter]))
        if len(found) == tables.ROWS_FOR_HEADER:
            break
    return found


def read(file: TextIO, reading: Reading, usual: str) -> Records:
    if not (opening := opening_lines(file, reading, usual)):
        return
    header = opening[tables.find_header([line.cells for line in opening], reading)]
    if header is not opening[0]:
        tables.note_title(header.number, reading)

    def body() -> Iterator[str]:
        return islice(lines(file, reading.name), header.number - 1, None)

    mark = header.delimiter
    literal = mark == "\t" and _quotes_are_text(body)
    reader = csv.reader(
        body(),
        delimiter=mark,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        # A header typed as "a, b" means that the space belongs to the delimiter.
        skipinitialspace=header.text.count(f"{mark} ") == header.text.count(mark) > 0,
        strict=True,
    )
    yield from tables.records(_numbered(reader, header.number, reading), reading)


def _numbered(reader: Any, first: int, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise unreadable(
            f"{reading.name}, line {line}: {error}.",
            'Close the quote. Inside a quoted cell, a quote is written twice (""). '
            "A cell holds at most 16 MiB.",
        ) from error


def _quotes_are_text(body: Callable[[], Iterator[str]]) -> bool:
    """Spreadsheets quote the cells of a TSV and scripts don't. Then a quote would swallow rows."""
    rows = csv.reader(body(), delimiter="\t", strict=True)
    try:
        swallows = any("\t" in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return True
    # Unquoted rows are one a line, so every line has as many tabs as the header.
    return swallows and len({line.count("\t") for line in body() if line.strip()}) == 1
