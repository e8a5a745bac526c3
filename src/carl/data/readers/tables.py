"""Rows of cells as records, for text files and workbooks alike."""

from collections import Counter
from collections.abc import Iterable, Sequence

from carl.data.readers.records import Reading, Record, Records, unreadable
from carl.data.rows import Drop
from carl.data.values import name_key

ROWS_FOR_HEADER = 30
_LONGEST_HEADING = 40


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def is_sure_header(cells: Sequence[str], reading: Reading) -> bool:
    """One familiar word could be a title or a label. Two can't, nor can all that the user named."""
    has_named = bool(reading.named) and reading.named <= set(map(name_key, cells))
    # Prose that is parted at its commas may well hold "question" and "answer".
    is_prose = any(len(cell) > _LONGEST_HEADING for cell in cells)
    familiar = {name_key(cell) for cell in cells if reading.expects(cell)}
    return has_named or (len(familiar) > 1 and not is_prose)


def find_header(opening: Sequence[Sequence[str]], reading: Reading) -> int:
    """Which of a table's first filled rows is its header. Titles and notes may be above it."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in opening]
    familiar = [any(map(reading.expects, row)) for row in opening]
    for at, row in enumerate(opening):
        if is_sure_header(row, reading):
            return at
    wide = next((at for at, width in enumerate(widths) if width > 1), 0)
    # Below a header as wide as its row, a familiar word is only a cell.
    first = next((at for at in range(len(opening)) if familiar[at]), wide)
    return first if all(width < max(2, widths[first]) for width in widths[:first]) else wide


def note_title(line: int, reading: Reading) -> None:
    reading.note(f"The header of {reading.name} is line {line}. What is above it isn't read.")


def records(rows: Iterable[tuple[int, list[str]]], reading: Reading) -> Records:
    """`rows` start at the header, and each comes with its line."""
    header: list[str] = []
    for line, cells in rows:
        if is_blank(cells):
            continue
        if not header:
            header = _header(cells, line, reading)
        elif not is_blank(cells[len(header) :]):
            yield Drop(line, "more cells than the header has")
        elif cells[0].strip() == header[0] and [c.strip() for c in cells[: len(header)]] == header:
            reading.note(f"{reading.name} repeats its header, which isn't read as a row.")
        else:
            padded = cells + [""] * (len(header) - len(cells))
            yield Record(line, {k: v for k, v in zip(header, padded, strict=False) if k})


def _header(cells: list[str], line: int, reading: Reading) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(map(name_key, names)).items():
        if name and count > 1:
            raise unreadable(
                f"{reading.name}, line {line}: two columns are named '{name}'.", "Rename one."
            )
    return names
