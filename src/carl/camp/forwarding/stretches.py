"""Who was signed in, and with what consent, over time. It settles where a step may ever go."""

import time
from sqlite3 import Connection
from typing import NamedTuple

from carl.camp import session as sessions


class Stretch(NamedTuple):
    account: str
    """Empty while nobody is signed in."""
    telemetry: bool = False
    content: bool = False


NOBODY = Stretch("")


def observe(db: Connection) -> Stretch:
    """The present one. It is read under the database's lock, so changes are noted in order."""
    now = NOBODY
    if session := sessions.current():
        on = {flag for (flag,) in db.execute("SELECT flag FROM consent WHERE given")}
        now = Stretch(session.account, "telemetry" in on, "telemetry_content" in on)
    query = "SELECT account, telemetry, content FROM stretches ORDER BY number DESC LIMIT 1"
    last = Stretch(*db.execute(query).fetchone() or NOBODY)
    if now != last:
        # A login is first seen by the operation after it, which has begun by then.
        since = session.since if session and now.account != last.account else time.time()
        db.execute("INSERT INTO stretches VALUES (NULL, ?, ?, ?, ?)", (since, *now))
    return now


def during(db: Connection, start: float, end: float = float("inf")) -> set[Stretch]:
    query = "SELECT max(number) FROM stretches WHERE since <= ?"
    (first,) = db.execute(query, (start,)).fetchone()
    query = "SELECT account, telemetry, content FROM stretches WHERE number >= ? AND since <= ?"
    found = {Stretch(*row) for row in db.execute(query, (first or 0, end))}
    return found if first else found | {NOBODY}
