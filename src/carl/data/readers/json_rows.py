"""JSON in any arrangement, whatever the extension says: lines, an array, or a wrapped array."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TextIO

from carl.data.messages import is_conversation, is_turn
from carl.data.readers.json_scanner import Malformed, Scanner
from carl.data.readers.records import Reading, Record, Records, unreadable
from carl.data.readers.streams import lines
from carl.data.rows import Drop
from carl.data.values import DECODER, TOO_DEEP, fault_in, name_key
from carl_core.redaction import excerpt

_GIVE_ROWS = "Give one array of objects, or one object on each line."


def read(file: TextIO, reading: Reading) -> Records:
    try:
        yield from _arrangement(file, reading)
    except Malformed as error:
        raise unreadable(f"{reading.name}, {error}.", _GIVE_ROWS) from error


def _arrangement(file: TextIO, reading: Reading) -> Records:
    scanner = Scanner(file, reading.name)
    opening, start = scanner.peek(), scanner.line
    if opening == "[":
        first: Any = next(scanner.items(), (0, None))[1]
        if is_turn(first) and first.keys() & {"content", "value"}:
            return _values(Scanner(file, reading.name))
        return _arrays(Scanner(file, reading.name))
    if opening != "{":
        some = [line.strip() for line in islice(lines(file, reading.name), start - 1, start + 20)]
        if opening and not any(line.startswith("{") and "}" in line for line in some):
            raise Malformed(
                start, f"it opens with {excerpt(some[0], 40)!r}, which is no row of JSON"
            )
        return _lines(file, reading)
    try:
        outline = _Outline.of(scanner)
    except Malformed:
        if _has_whole_lines(file, reading, start):
            return _lines(file, reading)
        raise
    one_line = scanner.line == start
    if not scanner.peek() and (key := outline.key_of_rows(reading)):
        return _wrapped(Scanner(file, reading.name), key)
    return _lines(file, reading) if one_line else _values(Scanner(file, reading.name))


@dataclass
class _Outline:
    """What the file's first object holds. It may be a row, or a wrapper around them all."""

    keys: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    """Keys that hold a list of objects other than messages."""
    series: list[str] = field(default_factory=list)
    """Keys that hold what looks like a whole column."""

    @classmethod
    def of(cls, scanner: Scanner) -> "_Outline":
        outline = cls()
        for key in scanner.keys():  # noqa: SIM118 - not a dict
            outline.keys.append(key)
            if scanner.peek() != "[":
                value = scanner.value()
                if isinstance(value, dict) and value and all(map(str.isdecimal, value)):
                    outline.series.append(key)
                continue
            for at, (_, item) in enumerate(scanner.items()):
                if at == 0 and not is_turn(item):
                    (outline.tables if isinstance(item, dict) else outline.series).append(key)
        return outline

    def key_of_rows(self, reading: Reading) -> str | None:
        if len(self.series) > 1 and self.series == self.keys:
            raise unreadable(
                f"{reading.name} holds a list for each column, not an object for each row.",
                'Write it by rows. In pandas, that is to_json(orient="records", lines=True).',
            )
        plain = [key for key in self.keys if key not in self.tables]
        # Columns that the user named, and that aren't here, must be further in.
        named_inside = reading.named and reading.named.isdisjoint(map(name_key, self.keys))
        is_row = any(map(reading.expects, plain)) or any(
            key in reading.named for key in self.tables
        )
        if is_row and not named_inside:
            return None
        if len(self.tables) > 1:
            raise unreadable(
                f"{reading.name} holds several lists of rows: {', '.join(self.tables[:10])}.",
                "Save each in a file of its own.",
            )
        return next(iter(self.tables), None)


def _has_whole_lines(file: TextIO, reading: Reading, start: int) -> bool:
    """Whether a file whose first object is broken is JSON Lines, of which only that is lost."""
    first, *rest = islice(lines(file, reading.name), start - 1, start + 20)
    return not any(map(str.strip, rest)) or (
        not first.rstrip().endswith(("{", "[")) and any(line.startswith("{") for line in rest)
    )


def _lines(file: TextIO, reading: Reading) -> Records:
    for number, line in enumerate(lines(file, reading.name), 1):
        if line.strip():
            try:
                yield _record(number, DECODER.decode(line.strip().removesuffix(",")))
            except ValueError:
                yield Drop(number, "not valid JSON")
            except RecursionError:
                yield Drop(number, TOO_DEEP)


def _arrays(scanner: Scanner) -> Records:
    while scanner.peek() == "[":
        yield from (_record(line, value) for line, value in scanner.items())
    if scanner.peek():
        raise Malformed(scanner.line, "Text after the array")


def _values(scanner: Scanner) -> Records:
    """One after another, however they are laid out, as jq prints them."""
    while scanner.peek():
        yield _record(scanner.line, scanner.value())
        scanner.skip(",")


def _wrapped(scanner: Scanner, wanted: str) -> Records:
    for key in scanner.keys():  # noqa: SIM118 - not a dict
        if scanner.peek() != "[":
            scanner.value()
            continue
        yield from (_record(line, value) for line, value in scanner.items() if key == wanted)


def _record(line: int, value: Any) -> Record | Drop:
    if is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        return Drop(line, "not a JSON object")
    return Drop(line, fault) if (fault := fault_in(value)) else Record(line, value)
