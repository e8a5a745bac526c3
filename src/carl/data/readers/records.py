"""What every reader is given, and what it gives back."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from carl.data.columns import USUAL_NAMES
from carl.data.marks import MARKS
from carl.data.rows import Drop
from carl.data.values import name_key
from carl_core.errors import InputError

MAX_ROW_BYTES = 16 << 20

Note = Callable[[str], None]


class Record(NamedTuple):
    line: int
    value: dict[str, Any]
    file: str | None = None
    """Which file or sheet, where the source has several."""


Records = Iterator[Record | Drop]


class Reading(NamedTuple):
    name: str
    """Of the file, for messages."""
    named: frozenset[str]
    """Columns that the user named."""
    note: Note
    sheet: str | None = None

    def expects(self, column: str) -> bool:
        return (key := name_key(column)) in USUAL_NAMES or key in self.named

    def needs(self, column: str) -> bool:
        """Whether a row is spoilt when its value in this column can't be read."""
        return self.expects(column) or name_key(column) in MARKS


def unreadable(message: str, hint: str) -> InputError:
    return InputError("carl.data.unreadable", message, hint)


def too_long(name: str, line: int) -> InputError:
    return unreadable(
        f"{name}, line {line}: a row is over the limit of 16 MiB.", "Split or remove that row."
    )
