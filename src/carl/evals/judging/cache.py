"""Verdicts that have been paid for, in a database of their own that can be deleted at any time."""

import sqlite3
from collections.abc import Iterable
from contextlib import AbstractContextManager

from carl.runtime.database import transaction_in
from carl.runtime.project import user_state

MIGRATIONS = (
    ("CREATE TABLE verdicts (key TEXT PRIMARY KEY, verdict TEXT NOT NULL, reason TEXT NOT NULL)",),
)


def _transaction() -> AbstractContextManager[sqlite3.Connection]:
    hint = "It only caches the judges' verdicts. If it is damaged, delete it."
    return transaction_in(user_state() / "verdicts.db", MIGRATIONS, hint)


def recall(keys: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The verdict and the reason, for each key that has them."""
    query = "SELECT verdict, reason FROM verdicts WHERE key = ?"
    with _transaction() as db:
        return {key: found for key in keys if (found := db.execute(query, (key,)).fetchone())}


def keep(key: str, verdict: str, reason: str) -> tuple[str, str]:
    """Returns what is kept. Of two processes that asked at once, both go by the first."""
    with _transaction() as db:
        db.execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?, ?)", (key, verdict, reason))
        kept = db.execute("SELECT verdict, reason FROM verdicts WHERE key = ?", (key,)).fetchone()
    return kept[0], kept[1]
