"""A file as text, a block at a time, with its secrets masked and its lines where they were."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from carl.handles.data.masking import MARGIN
from carl_core import redaction
from carl_core.errors import InputError

SAMPLE = 64 * 1024
BLOCK = 256 * 1024
NOT_TEXT = "carl.file.binary"
UNDECODED = re.compile("[\ud800-\udfff]")
_NOT_IN_TEXT = bytes([*range(7), *range(14, 27), *range(28, 32)])
"""A stray one is no matter, and a log may have bells, backspaces and escapes."""
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_KINDS = {
    b"%PDF-": ("a PDF", "`context ingest` reads it."),
    b"PK\x03\x04": ("a zip archive", "`context ingest` reads .docx, and `data check` .xlsx."),
    b"PAR1": ("a Parquet file", "`data check` reads it."),
    b"\x1f\x8b": ("compressed with gzip", "`data check` reads a dataset in it."),
}


class Encoding(NamedTuple):
    name: str
    mark: bytes = b""

    @property
    def errors(self) -> str:
        """Whatever doesn't decode is kept, so that an edit writes it back as it was."""
        return "surrogateescape" if self.name in ("utf-8", "cp1252") else "surrogatepass"

    @property
    def notes(self) -> list[str]:
        if self.name == "cp1252":
            return ["It is not UTF-8, and was read as Windows-1252. Accents may be wrong."]
        return [] if self.name == "utf-8" else [f"It is in {self.name.upper()}."]


def encoding_of(start: bytes, name: str) -> Encoding:
    """Raises if it isn't text."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return Encoding(encoding, mark)
    kind = next((each for magic, each in _KINDS.items() if start.startswith(magic)), None)
    if kind or len(start) - len(start.translate(None, _NOT_IN_TEXT)) > max(1, len(start) // 100):
        what, hint = kind or ("binary, or UTF-16 with no byte-order mark", "Save text as UTF-8.")
        raise InputError(NOT_TEXT, f"{name} is not plain text: it is {what}.", hint)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(
        start, len(start) < SAMPLE
    )
    undecoded = 0 if text.isascii() else len(UNDECODED.findall(text))
    decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
    return Encoding("cp1252" if undecoded > decoded else "utf-8")


def printable(text: str) -> str:
    return text if text.isascii() else UNDECODED.sub("\ufffd", text)


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Block(NamedTuple):
    before: str
    text: str
    after: str

    def masked(self) -> str:
        """A secret is found whole wherever the block ends, and its line breaks stay."""
        around, parts = self.before + self.text + self.after, []
        done, end = len(self.before), len(self.before) + len(self.text)
        for begins, ends in redaction.spans(around):
            if max(begins, done) < min(ends, end):
                breaks = "\n" * around.count("\n", max(begins, done), min(ends, end))
                parts += [around[done:begins], redaction.MASK * (begins >= done), breaks]
                done = ends
        return printable("".join([*parts, around[done:end]]))


def masked(text: str) -> str:
    return Block("", text, "").masked()


class Text:
    """Every kind of line ending comes as a newline."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.encoding = encoding_of(file.read(SAMPLE), name)
        file.seek(len(self.encoding.mark))
        wide = self.encoding.errors == "surrogatepass"
        self._file = io.TextIOWrapper(
            file, self.encoding.name, "replace" if wide else self.encoding.errors
        )

    def blocks(self) -> Iterator[Block]:
        margin = max(MARGIN, redaction.longest_spelling())
        size = max(BLOCK, margin)
        before, text = "", self._file.read(size)
        while text:
            after = self._file.read(size)
            yield Block(before, text, after[:margin])
            before, text = text[-margin:], after
