"""The record of sales.

settling → credited     written before the facilitator is asked to settle, so a kill loses nothing
settling → failed       the facilitator said that no money moved
settling → doubtful     it lapsed, or was used, and nobody can tell; the admin looks at the chain
failed → doubtful       it was used after all
"""

import json
from dataclasses import astuple, dataclass, replace
from sqlite3 import Connection
from typing import Any, Literal

from carl.bridges.camp import credits
from carl.wallet.caps import dollars


@dataclass(frozen=True)
class Sale:
    id: str
    org: str
    member: str
    time: float
    credits: int
    payload: str
    """x402's, which has its own version. What it accepts is the camp's own requirements."""
    facilitator: str
    status: Literal["new", "settling", "credited", "failed", "doubtful"] = "new"
    receipt: str = ""
    reason: str = ""

    @property
    def network(self) -> str:
        return str(json.loads(self.payload)["accepted"]["network"])


def find(db: Connection, id: str) -> Sale | None:
    row = db.execute("SELECT * FROM sales WHERE id = ?", (id,)).fetchone()
    return row and Sale(*row)


def any_of(db: Connection, org: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sales WHERE org = ?", (org,)).fetchone())


def keep(db: Connection, sale: Sale, **changes: Any) -> Sale:
    sale = replace(sale, **changes)
    db.execute("INSERT OR REPLACE INTO sales VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(sale))
    if sale.status == "credited":
        why = f"Bought for ${_price(sale)}"
        credits.change(db, sale.org, sale.credits, why, f"x402:{sale.id}", sale.member)
    return sale


def unfinished(db: Connection) -> list[Sale]:
    query = "SELECT * FROM sales WHERE status = 'settling' ORDER BY time"
    return [Sale(*row) for row in db.execute(query)]


def latest(db: Connection) -> list[dict[str, Any]]:
    """Every one that is unresolved, and the last few others."""
    query = """SELECT orgs.name, sales.* FROM sales JOIN orgs ON orgs.id = org
        WHERE status IN ('settling', 'doubtful')
            OR sales.id IN (SELECT id FROM sales ORDER BY time DESC LIMIT 20)
        ORDER BY time DESC"""
    return [_described(Sale(*row), org) for org, *row in db.execute(query)]


def _described(sale: Sale, org: str) -> dict[str, Any]:
    authorization = json.loads(sale.payload)["payload"]["authorization"]
    return {
        "time": sale.time,
        "org": org,
        "credits": sale.credits,
        "usd": _price(sale),
        "status": sale.status,
        "payer": authorization["from"],
        "nonce": authorization["nonce"],
        "transaction": sale.receipt or None,
        "reason": sale.reason or None,
    }


def _price(sale: Sale) -> str:
    return dollars(int(json.loads(sale.payload)["accepted"]["amount"]))
