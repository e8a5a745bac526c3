"""Walking a JSON file of any size, with one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from carl.data.readers.records import MAX_ROW_BYTES, too_long
from carl.data.readers.streams import checked
from carl.data.values import DECODER, TOO_DEEP

_CHUNK = 1 << 16
_WORD = re.compile(r"[^\s\ufeff]")
# A literal, a number or an escape that a chunk cuts in two is shorter than this.
_LONGEST_CUT = 32


class Malformed(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Scanner:
    def __init__(self, file: TextIO, name: str, decoder: json.JSONDecoder = DECODER) -> None:
        file.seek(0)
        self._file, self._name, self._decoder = file, name, decoder
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that isn't a space, or nothing at the end."""
        while not (found := _WORD.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                line = self.line + self._text.count("\n", self._at, error.pos)
                if not (cut and self._read_more()):
                    raise Malformed(line, error.msg.removesuffix(" at")) from error
            except RecursionError as error:
                raise Malformed(self.line, TOO_DEEP) from error
            except ValueError as error:
                raise Malformed(self.line, "a number with too many digits") from error
            else:
                if end - self._at > MAX_ROW_BYTES:
                    raise too_long(self._name, self.line)
                if not (
                    isinstance(value, int | float) and self._near_end(end) and self._read_more()
                ):
                    self._advance(end)
                    return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Those of the array that comes next, each with its line."""
        for _ in self._members("[", "]"):
            yield self.line, self.value()

    def keys(self) -> Iterator[str]:
        """Those of the object that comes next. The caller reads each one's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise Malformed(self.line, "Expecting a name in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while not self.skip(closing):
            yield
            if not self.skip(",") and self.peek() != closing:
                raise Malformed(self.line, f"Expecting ',' or '{closing}'")

    def _expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise Malformed(self.line, f"Expecting '{mark}'")

    def _near_end(self, at: int) -> bool:
        return len(self._text) - at < _LONGEST_CUT

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_BYTES:
            raise too_long(self._name, self.line)
        # Doubling keeps a long row's cost in step with its length.
        if more := self._file.read(max(_CHUNK, len(rest))):
            self._text, self._at = checked(rest + more, self._name, self.line), 0
        return bool(more)
