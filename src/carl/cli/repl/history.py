"""What was typed, kept for the up arrow and Ctrl-R."""

import json
import os
import re
from collections.abc import Callable, Iterable

from prompt_toolkit.history import History

from carl.runtime import secret_store
from carl.runtime.project import user_state
from carl_core import redaction
from carl_core.errors import CarlError, as_carl_error

FORMAT = 1
LONGEST_ENTRY, MOST_READ = 16 << 10, 512 << 10
_SETS_SECRET = re.compile(
    r"""(?:^\s*/|\bcarl\s|\s/)[^\n]*?\b"""
    r"""(?:secret["']?[\s.]+["']?set|wallet["']?[\s.]+["']?(?:import|create|unlock))\b"""
)


def sets_secret(line: str) -> bool:
    return bool(_SETS_SECRET.search(line[:LONGEST_ENTRY]))


def presentable(line: str) -> str:
    """Someone may well type the value after `/secret set`, and it could be any of the words."""
    found = _SETS_SECRET.search(line[:LONGEST_ENTRY])
    return redaction.mask(f"{line[: found.end()]} ..." if found else line)


class SavedHistory(History):
    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path, self._warn = user_state() / "history.jsonl", warn

    def load_history_strings(self) -> Iterable[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - MOST_READ))
                lines = file.read().splitlines()
        except FileNotFoundError:
            return []
        except OSError as error:
            self._warn(f"The history can't be read: {error}")
            return []
        return [text for text in map(_entry, reversed(lines)) if text]

    def append_string(self, string: str) -> None:
        if not sets_secret(string):
            super().append_string(string)

    def store_string(self, string: str) -> None:
        if len(string) > LONGEST_ENTRY:
            return
        try:
            redaction.remember_environment()
            secret_store.remember_all()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "w") as file:
                file.write(json.dumps({"format": FORMAT, "text": redaction.mask(string)}) + "\n")
        except (CarlError, OSError) as error:
            self._warn(f"That line isn't in the history: {as_carl_error(error).message}")


def _entry(line: bytes) -> str | None:
    """None for a line that was cut, by the seek or by a kill, or is of a later format."""
    try:
        found = json.loads(line)
        return str(found["text"]) if found["format"] == FORMAT else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
