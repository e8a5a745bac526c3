"""An org's credits, which are whole numbers. Each change happens once."""

import time
from sqlite3 import Connection
from typing import Any

from carl_core.errors import InputError, Refused

MOST = 10**12


def balance(db: Connection, org: str) -> int:
    return int(db.execute("SELECT credits FROM orgs WHERE id = ?", (org,)).fetchone()[0])


def change(
    db: Connection, org: str, amount: int, reason: str, reference: str, member: str | None = None
) -> bool:
    """False, with nothing changed, if the org has had a change with this `reference`."""
    query = "SELECT 1 FROM credit_changes WHERE org = ? AND reference = ?"
    if db.execute(query, (org, reference)).fetchone():
        return False
    if (held := balance(db, org)) + amount < 0:
        raise Refused(
            "carl.budget.insufficient_credits",
            f"That takes {-amount} credits, and the org has {held}.",
            "The camp's admin adds some with `carl camp admin credits`; or try `carl camp buy`.",
        )
    if amount > MOST:
        raise InputError("carl.usage.invalid", f"At most {MOST:,} are added at once.", "Add fewer.")
    db.execute("UPDATE orgs SET credits = credits + ? WHERE id = ?", (amount, org))
    db.execute(
        "INSERT INTO credit_changes VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (org, reference, member, amount, reason, time.time()),
    )
    return True


def history(db: Connection, org: str, limit: int) -> list[dict[str, Any]]:
    """Newest first."""
    query = """SELECT time, amount, reason, members.name FROM credit_changes
        LEFT JOIN members ON members.id = member
        WHERE credit_changes.org = ? ORDER BY number DESC LIMIT ?"""
    keys = ("time", "amount", "reason", "member")
    return [dict(zip(keys, row, strict=True)) for row in db.execute(query, (org, limit))]
