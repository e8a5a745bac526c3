"""What each command takes, read from a file: some operations need half a second to import.

`scripts/completion_table.py` writes the file from the operations themselves.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FILE = Path(__file__).with_name("table.json")


class Slot(NamedTuple):
    """A flag, or the place of an argument."""

    flag: str = ""
    about: str = ""
    takes: Sequence[str] = ()
    """Any of value, many, paths, runs, last and keys. A switch takes nothing."""
    choices: Sequence[str] = ()


def slots(command: str) -> list[Slot]:
    return [Slot(*each) for each in _table()["commands"][command]]


def config_keys() -> list[str]:
    return [*_table()["keys"]]


@cache
def _table() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(FILE.read_text(encoding="utf-8"))
    return found
