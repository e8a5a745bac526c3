"""Plain text as documents."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import TextIO

from carl.data.readers import delimited, tables
from carl.data.readers.records import MAX_ROW_BYTES, Reading, Record, Records, too_long
from carl.data.readers.streams import lines

_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')


def true_kind(file: TextIO, reading: Reading) -> str:
    """Spreadsheets save tables as .txt, and so do people with JSON."""
    if _JSON.match(file.read(4096)):
        return "json"
    if reading.named == {"text"}:
        return "text"
    opening = delimited.opening_lines(file, reading, "\t")
    if any(tables.is_sure_header(line.cells, reading) for line in opening[:5]):
        return "tsv"
    tabs = {line.text.strip().count("\t") for line in opening}
    return "tsv" if len(opening) > 1 and len(tabs) == 1 and 0 not in tabs else "text"


def read(file: TextIO, reading: Reading, *, whole: bool) -> Records:
    """The whole file, or else each paragraph, or with no blank line in the file, each line."""
    blocks: Iterator[Iterator[tuple[int, str]]]
    if whole:
        blocks = iter([enumerate(lines(file, reading.name), 1)])
    else:
        filled = (key for key, _ in groupby(lines(file, reading.name), _is_filled) if key)
        paragraphs = len(list(islice(filled, 2))) > 1
        groups = groupby(
            enumerate(lines(file, reading.name), 1),
            lambda line: _is_filled(line[1]) if paragraphs else line[0],
        )
        blocks = (block for _, block in groups)
    for block in blocks:
        first, size, texts = 0, 0, []
        for number, line in block:
            first, size = first or number, size + len(line)
            if size > MAX_ROW_BYTES:
                raise too_long(reading.name, first)
            texts.append(line.rstrip("\r\n"))
        if (text := "\n".join(texts).strip("\n")).strip():
            yield Record(first, {"text": text})


def _is_filled(line: str) -> bool:
    return bool(line.strip())
