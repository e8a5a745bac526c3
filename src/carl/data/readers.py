"""Files as records, each with its line. Values stay as they were written."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from carl.data.rows import Drop
from carl.data.values import WrittenFloat as WrittenFloat
from carl_core.errors import InputError

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 64
TABLES = (".csv", ".tsv")
JSON_FILES = (".jsonl", ".json", ".ndjson")

_SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    line: int
    value: dict[str, Any]
    file: str | None = None


_DECODER = json.JSONDecoder(parse_float=WrittenFloat)


def unreadable(message: str, hint: str) -> InputError:
    return InputError("carl.data.unreadable", message, hint)


def read_records(source: str) -> Iterator[Record | Drop]:
    path = Path(source)
    suffix = path.suffix.lower()
    if not path.exists():
        raise unreadable(
            f"There is no file {path}.", "Paths in a config file are relative to that file."
        )
    if path.is_dir() or suffix not in TABLES + JSON_FILES:
        raise unreadable(
            f"{path} is not a kind of file that CARL reads.",
            f"Give one file that ends in {', '.join(TABLES + JSON_FILES)}.",
        )
    try:
        with path.open("rb") as raw:
            wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", newline="") as file:
            yield from _table(file, path) if suffix in TABLES else _json(file, path)
    except UnicodeError as error:
        raise unreadable(
            f"{path} is not UTF-8 text ({error}).",
            "Save it as UTF-8. In a spreadsheet, that is 'CSV UTF-8'.",
        ) from error
    except OSError as error:
        raise unreadable(f"Can't read {path}: {error.strerror}.", "Check the path.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise _too_long(path, number)
        yield line


def _too_long(path: Path, line: int) -> InputError:
    return unreadable(
        f"{path}, line {line}: a row is over the limit of 16 MiB.", "Split or remove that row."
    )


def _json(file: TextIO, path: Path) -> Iterator[Record | Drop]:
    """An array or one object a line, whatever the extension says."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from _array(file.read(), path)
        return
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            try:
                yield _record(number, _DECODER.decode(line))
            except ValueError:
                yield Drop(number, "not valid JSON")
            except RecursionError:
                yield Drop(number, _TOO_DEEP)


def _array(text: str, path: Path) -> Iterator[Record | Drop]:
    def skip_space(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    at, line, counted = skip_space(text.index("[") + 1), 1, 0
    try:
        while not text.startswith("]", at):
            line, counted = line + text.count("\n", counted, at), at
            value, end = _DECODER.raw_decode(text, at)
            if end - at > MAX_ROW_BYTES:
                raise _too_long(path, line)
            yield _record(line, value)
            at = skip_space(end)
            if not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at = skip_space(at + (text[at] == ","))
        if text[at + 1 :].strip():
            raise json.JSONDecodeError("Text after the array", text, skip_space(at + 1))
    except json.JSONDecodeError as error:
        raise unreadable(
            f"{path}, line {error.lineno}: {error.msg}.",
            "Give one array of objects, or one object on each line.",
        ) from error
    except RecursionError as error:
        raise unreadable(f"{path}, line {line}: {_TOO_DEEP}.", "Flatten that row.") from error


_TOO_DEEP = f"nested past the limit of {MAX_DEPTH} levels"


def _record(line: int, value: Any) -> Record | Drop:
    if not isinstance(value, dict):
        return Drop(line, "not a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = [*chain.from_iterable(i.values() if isinstance(i, dict) else i for i in level)]
        if not all(_is_unicode(child) for child in children if isinstance(child, str)):
            return Drop(line, "half of a Unicode surrogate pair")
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return Record(line, value)
    return Drop(line, _TOO_DEEP)


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _table(file: TextIO, path: Path) -> Iterator[Record | Drop]:
    opening = next((line for line in _lines(file, path) if line.strip()), "")
    file.seek(0)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = max(
        usual + "\t;,", key=lambda mark: len(next(csv.reader([opening], delimiter=mark)))
    )
    csv.field_size_limit(MAX_ROW_BYTES)
    # A header typed as "a, b" means that the space belongs to the delimiter.
    spaced = opening.count(f"{delimiter} ") == opening.count(delimiter) > 0
    literal = delimiter == "\t" and _quotes_are_text(file, path)
    reader = csv.reader(
        _lines(file, path),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=spaced,
        strict=True,
    )
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = _header(cells, path, line)
            elif any(cell.strip() for cell in cells[len(header) :]):
                yield Drop(line, "more cells than the header has")
            else:
                padded = cells + [""] * (len(header) - len(cells))
                yield Record(line, {k: v for k, v in zip(header, padded, strict=False) if k})
            line = reader.line_num + 1
    except csv.Error as error:
        raise unreadable(
            f"{path}, line {line}: {error}.",
            'Close the quote. Inside a quoted cell, a quote is written twice (""). '
            "A cell holds at most 16 MiB.",
        ) from error


def _quotes_are_text(file: TextIO, path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV and scripts don't. Then a quote would swallow rows."""
    rows = csv.reader(_lines(file, path), delimiter="\t", strict=True)
    try:
        swallows = any("\t" in cell and "\n" in cell for row in rows for cell in row)
        file.seek(0)
        # Unquoted rows are one a line, so every line has as many tabs as the header.
        return swallows and len({x.count("\t") for x in _lines(file, path) if x.strip()}) == 1
    except csv.Error:
        return True
    finally:
        file.seek(0)


def _header(cells: list[str], path: Path, line: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(name.casefold() for name in names).items():
        if name and count > 1:
            raise unreadable(f"{path}, line {line}: two columns are named '{name}'.", "Rename one.")
    return names
