"""A set of hashes that spills to a temporary file, so that memory doesn't grow with the rows."""

import sqlite3
from types import TracebackType
from typing import Self

from carl_core.errors import CarlError


class Seen:
    def __init__(self) -> None:
        # With no name, SQLite keeps the database in its cache until that is full, and deletes it.
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA cache_size = -10000")
        self._db.execute("CREATE TABLE seen (key INTEGER PRIMARY KEY, line INTEGER)")

    def add(self, key: str, line: int) -> bool:
        """Whether it is new."""
        added = self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (_short(key), line))
        return bool(added.rowcount)

    def line_of(self, key: str) -> int | None:
        """Where it was first seen."""
        found = self._db.execute("SELECT line FROM seen WHERE key = ?", (_short(key),)).fetchone()
        return int(found[0]) if found else None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._db.close()
        if isinstance(error, sqlite3.OperationalError):
            raise CarlError(
                "carl.io.failed",
                f"Can't write a temporary file: {error}.",
                "Free some disk space, or set TMPDIR to a folder that has some.",
            ) from error


def _short(key: str) -> int:
    return int(key[:15], 16)
