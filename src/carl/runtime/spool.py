"""A result that is a list too long for memory."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any


class Spool:
    """Rows that wait in a temporary file. Nobody sees any of them unless the operation succeeds."""

    def __init__(self, lines: Iterable[str]) -> None:
        """Each of `lines` is one JSON value, with no newline."""
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115
        try:
            self._file.writelines(line + "\n" for line in lines)
        except BaseException:
            self._file.close()
            raise

    def lines(self) -> Iterator[str]:
        """Can be read once."""
        with self._file:
            self._file.seek(0)
            yield from (line[:-1] for line in self._file)

    def values(self) -> list[Any]:
        return [json.loads(line) for line in self.lines()]
