"""A set of hashes that spills to a temporary file, so that memory doesn't grow with the rows."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from carl_core.errors import CarlError


@contextmanager
def scratch_database(what: str) -> Iterator[sqlite3.Connection]:
    try:
        # With no name, SQLite keeps the database in its cache until that is full, and deletes it.
        with closing(sqlite3.connect("")) as db:
            yield db
    except sqlite3.OperationalError as error:
        raise CarlError(
            "carl.io.failed",
            f"Can't keep the index of {what} in a temporary file: {error}.",
            "Free some disk space, or set TMPDIR to a folder that has some.",
        ) from error


class Seen:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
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


def _short(key: str) -> int:
    return int(key[:15], 16)
