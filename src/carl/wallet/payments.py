"""The record of payments, which is also what the caps are held against.

reserved → released     no signature left the machine, so it doesn't count
reserved → sent         written before the signature leaves
sent → paid | refused   a refused one counts too: whoever holds a signature can still use it
refused → sent          only after all that a new payment needs
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from sqlite3 import Connection
from typing import Any, Literal

from carl.runtime.database import transaction
from carl.runtime.runs import has_ended, on_this_host
from carl.wallet import caps
from carl.wallet.caps import Amounts
from carl_core.errors import CarlError
from carl_core.retry import Transient

DAY = 24 * 3600
CHOSEN = "chosen:"
"""Begins a key that the user gave, as against one made from a call's id."""
_IN_SESSION = "EXISTS (SELECT 1 FROM json_each(sessions) WHERE value = :session)"


@dataclass(frozen=True)
class Payment:
    id: str
    time: float
    status: Literal["reserved", "released", "sent", "paid", "refused"]
    request: str
    """A hash of what is being bought."""
    url: str
    actor: str
    sessions: str
    microdollars: int
    coin: str
    network: str
    pay_to: str
    holder: str | None = None
    """The process that is working on it."""
    authorization: str | None = None
    """The signed header, kept to be sent again."""
    expires: float | None = None
    receipt: str | None = None
    http_status: int | None = None
    truncated: bool | None = None
    reason: str | None = None

    def described(self) -> dict[str, Any]:
        shown = ("id", "time", "status", "url", "actor", "coin", "network", "pay_to", "reason")
        return {name: getattr(self, name) for name in shown} | {
            "usd": caps.dollars(self.microdollars),
            "session": json.loads(self.sessions)[0],
            "transaction": self.receipt,
        }


def take_earlier(request: str, key: str | None, *, new: bool) -> Payment | None:
    """The payment that this request is a retry of. Unless it is paid, the caller now holds it."""
    with _swept() as db:
        found = _under(db, key) or (None if new else _unresolved(db, request, key))
        if found and found.status == "paid" and found.http_status:
            _bind(db, key, found)
        if not found or found.status == "paid":
            return found
        if found.holder:
            raise _busy()
        _bind(db, key, found)
        query = "UPDATE payments SET holder = ?, reason = coalesce(reason, ?) WHERE id = ?"
        db.execute(query, (_this_process(), "No answer came.", found.id))
        return found


def _unresolved(db: Connection, request: str, key: str | None) -> Payment | None:
    query = """SELECT * FROM payments AS it WHERE request = :request
        -- One on its first way out has no reason yet: a command beside it is another purchase.
        AND (reason IS NOT NULL OR (status = 'sent' AND holder IS NULL))
        AND (status = 'sent' OR (status IN ('refused', 'paid') AND (expires > :now OR http_status)))
        -- A later payment takes its place, unless it may be on its way to the chain.
        AND ((status = 'sent' AND expires > :now) OR NOT EXISTS (
            SELECT 1 FROM payments WHERE request = :request AND time > it.time
                AND status IN ('sent', 'refused', 'paid')
        ))
        -- Two keys that were chosen are two purchases.
        AND NOT (coalesce(:key, '') LIKE :chosen AND id IN (
            SELECT payment FROM payment_keys WHERE key LIKE :chosen
        ))
        ORDER BY time LIMIT 1"""
    given = {"request": request, "now": time.time(), "key": key, "chosen": f"{CHOSEN}%"}
    row = db.execute(query, given).fetchone()
    return row and Payment(*row)


def reserve(payment: Payment, key: str | None, limits: Amounts) -> None:
    """The check and the entry are one transaction, so processes can't both take the last room."""
    with _swept() as db:
        if _under(db, key):
            raise _busy()
        caps.require_room(payment.microdollars, _used(db, json.loads(payment.sessions)), limits)
        row = asdict(replace(payment, holder=_this_process()))
        db.execute(f"INSERT INTO payments VALUES ({', '.join(f':{it}' for it in row)})", row)
        _bind(db, key, payment)


def reserve_again(payment: Payment, sessions: Sequence[str], limits: Amounts) -> Payment:
    """A refused payment must fit today's caps, and counts in the session that resends it too."""
    with _swept() as db:
        caps.require_room(payment.microdollars, _used(db, sessions, but=payment.id), limits)
        all_of = json.dumps([*dict.fromkeys([*json.loads(payment.sessions), *sessions])])
        db.execute("UPDATE payments SET sessions = ? WHERE id = ?", (all_of, payment.id))
    return replace(payment, sessions=all_of)


def withhold(payment: Payment, reason: str | None) -> None:
    """Why what was paid for hasn't reached the buyer. While there is a reason, a retry gets it."""
    with transaction() as db:
        db.execute("UPDATE payments SET reason = ? WHERE id = ?", (reason, payment.id))


def change(payment: Payment, **changes: Any) -> Payment:
    sets = ", ".join(f"{name} = :{name}" for name in changes)
    query = f"UPDATE payments SET {sets} WHERE id = :id AND status NOT IN ('released', 'paid')"
    with transaction() as db:
        if not db.execute(query, changes | {"id": payment.id}).rowcount:
            message = f"Another process has ended payment {payment.id[:8]}."
            raise CarlError("carl.wallet.taken_over", message, "See `carl wallet history`.")
    return replace(payment, **changes)


def let_go(id: str) -> None:
    with transaction() as db:
        _let_go(db, id)


def used(sessions: Sequence[str]) -> Amounts:
    with _swept() as db:
        return _used(db, sessions)


def newest_first(limit: int, session: str | None = None) -> list[Payment]:
    query = f"""SELECT * FROM payments WHERE :session IS NULL OR {_IN_SESSION}
        ORDER BY time DESC LIMIT :limit"""
    with _swept() as db:
        return [Payment(*row) for row in db.execute(query, {"session": session, "limit": limit})]


def _used(db: Connection, sessions: Sequence[str], but: str = "") -> Amounts:
    def total(condition: str, **given: object) -> int:
        query = "SELECT coalesce(sum(microdollars), 0) FROM payments WHERE status != 'released'"
        query += f" AND id != :but AND ({condition})"
        return int(db.execute(query, given | {"but": but}).fetchone()[0])

    daily = total("time > :since OR status = 'reserved'", since=time.time() - DAY)
    return Amounts(daily, max(total(_IN_SESSION, session=each) for each in sessions))


@contextmanager
def _swept() -> Iterator[Connection]:
    """With the payments of killed processes let go."""
    with transaction() as db:
        held = db.execute("SELECT id, holder FROM payments WHERE holder IS NOT NULL").fetchall()
        for id, holder in held:
            if has_ended(json.loads(holder)):
                _let_go(db, id)
        yield db


def _let_go(db: Connection, id: str) -> None:
    db.execute("UPDATE payments SET status = 'released' WHERE id = ? AND status = 'reserved'", [id])
    db.execute("UPDATE payments SET holder = NULL WHERE id = ?", [id])


def _under(db: Connection, key: str | None) -> Payment | None:
    query = """SELECT payments.* FROM payment_keys JOIN payments ON id = payment
        WHERE key = ? AND status != 'released'"""
    row = db.execute(query, (key,)).fetchone()
    return row and Payment(*row)


def _bind(db: Connection, key: str | None, payment: Payment) -> None:
    if key:
        db.execute("INSERT OR REPLACE INTO payment_keys VALUES (?, ?)", (key, payment.id))


def _this_process() -> str:
    return json.dumps(on_this_host(os.getpid()))


def _busy() -> Transient:
    message = "Another process is sending this payment."
    return Transient(
        "carl.wallet.busy", message, "Wait for it: `carl wallet history` shows its end."
    )
