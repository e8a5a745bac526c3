"""Minutes and dollars that a session may use without asking."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from carl.runtime.access.lineage import root_session
from carl.runtime.access.places import is_unconfined
from carl.runtime.database import transaction
from carl.runtime.operation import Use
from carl_core.errors import InputError, Refused
from carl_core.steps import new_id

PURPOSES = ("train", "exec", "unconfined", "spend", "publish")
MICRO = 10**6


@dataclass(frozen=True)
class Allowance:
    id: str
    session: str
    effects: str
    seconds: float
    seconds_used: float
    microdollars: int
    microdollars_used: int
    revoked: bool

    def covers(self, use: Use) -> bool:
        purpose = "unconfined" if is_unconfined(use) else use.effect
        if self.revoked or purpose not in self.effects.split():
            return False
        left = self.seconds - self.seconds_used
        in_time = use.effect == "spend" or (left > 0 and left >= use.seconds)
        return in_time and in_micro(use.dollars) <= self.microdollars - self.microdollars_used

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "session": self.session,
            "for": self.effects.split(),
            "minutes": self.seconds / 60,
            "minutes_left": max(0, self.seconds - self.seconds_used) / 60,
            "dollars": _dollars(self.microdollars),
            "dollars_left": _dollars(self.microdollars - self.microdollars_used),
            "revoked": bool(self.revoked),
        }


def parse_dollars(text: str, flag: str) -> Decimal:
    if not re.fullmatch(r"\$?(\d{1,9}(\.\d{0,6})?|\.\d{1,6})", text):
        raise InputError(
            "carl.usage.invalid", f"{flag} {text} is not an amount of dollars.", f"Try {flag} 2.50."
        )
    return Decimal(text.removeprefix("$"))


def in_micro(dollars: Decimal) -> int:
    return math.ceil(dollars * MICRO)


def _dollars(micro: int) -> str:
    return f"{Decimal(micro) / MICRO:.{2 if micro % 10**4 == 0 else 6}f}"


def grant(session: str, purposes: Sequence[str], minutes: float, dollars: Decimal) -> Allowance:
    row = (new_id(), session, " ".join(purposes), minutes * 60, 0, int(dollars * MICRO), 0, False)
    with transaction() as db:
        db.execute("INSERT INTO allowances VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
    return Allowance(*row)


def granted(session: str | None = None) -> list[Allowance]:
    """Newest first."""
    query = "SELECT * FROM allowances WHERE :it IS NULL OR session = :it ORDER BY rowid DESC"
    with transaction() as db:
        return [Allowance(*row) for row in db.execute(query, {"it": session})]


def open_to(session: str) -> list[Allowance]:
    """Its own, and then, for a connection, those that it shares with its token's others."""
    return [it for each in dict.fromkeys([session, root_session(session)]) for it in granted(each)]


def revoke(ids: Collection[str]) -> None:
    with transaction() as db:
        db.executemany("UPDATE allowances SET revoked = 1 WHERE id = ?", [(each,) for each in ids])


def reserve(charged: Mapping[Use, str]) -> None:
    """Take what these uses are known to cost, all or nothing. Each maps to its allowance's id."""
    seconds = max(use.seconds for use in charged)
    with transaction() as db:
        for allowance in set(charged.values()):
            own = [use for use, id in charged.items() if id == allowance]
            cost = {
                "id": allowance,
                "seconds": seconds if any(use.effect != "spend" for use in own) else 0,
                "micro": sum(in_micro(use.dollars) for use in own),
            }
            taken = db.execute(
                """UPDATE allowances SET seconds_used = seconds_used + :seconds,
                    microdollars_used = microdollars_used + :micro
                WHERE id = :id AND NOT revoked AND microdollars_used + :micro <= microdollars
                    AND (:seconds = 0 OR seconds_used + :seconds <= seconds)""",
                cost,
            )
            if not taken.rowcount:
                raise spent("What is left of the session's allowance doesn't cover this.")


def charge(ids: Collection[str], seconds: float) -> bool:
    """Whether all of them still have time left. Negative seconds are given back."""
    with transaction() as db:
        rows = [
            db.execute(
                "UPDATE allowances SET seconds_used = max(0, seconds_used + ?) WHERE id = ? "
                "RETURNING seconds_used < seconds AND NOT revoked",
                (seconds, each),
            ).fetchall()
            for each in ids
        ]
    return all(row == [(1,)] for row in rows)


def spent(message: str) -> Refused:
    return Refused(
        "carl.budget.allowance_spent", message, "The person can add more: `carl allowance grant`."
    )
