"""Bearer tokens. Only their hashes are stored, so a copy of the database signs nobody in."""

import hashlib
import secrets
import time
from sqlite3 import Connection
from typing import Literal, NamedTuple

from carl.bridges.camp import accounts
from carl.bridges.camp.accounts import Member

Kind = Literal["login", "form", "code", "access", "refresh"]
LIFETIMES: dict[Kind, float] = {
    "login": 365 * 86400,
    "form": 600,
    "code": 120,
    "access": 3600,
    "refresh": 30 * 86400,
}


class Holder(NamedTuple):
    member: Member
    kind: Kind
    session: str
    bound_to: str | None
    """For a step of the browser's login: the client's challenge."""


def issue(db: Connection, kind: Kind, member: str, session: str, bound_to: str = "") -> str:
    token, now = f"carl_camp_{secrets.token_urlsafe(32)}", time.time()
    db.execute("DELETE FROM tokens WHERE expires < ?", (now,))
    row = (_hashed(token), kind, member, session, now + LIFETIMES[kind], bound_to or None)
    db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?)", row)
    return token


def holder(db: Connection, token: str, *kinds: Kind) -> Holder | None:
    query = "SELECT member, kind, session, bound_to FROM tokens WHERE hash = ? AND expires > ?"
    row = db.execute(query, (_hashed(token), time.time())).fetchone()
    member = row and row[1] in kinds and accounts.member(db, row[0])
    return Holder(member, *row[1:]) if member else None


def prolong(db: Connection, session: str) -> None:
    """A refresh token isn't replaced, so a client that is killed meanwhile keeps its session."""
    query = "UPDATE tokens SET expires = ? WHERE session = ? AND kind = 'refresh'"
    db.execute(query, (time.time() + LIFETIMES["refresh"], session))


def end_session(db: Connection, session: str) -> bool:
    return bool(db.execute("DELETE FROM tokens WHERE session = ?", (session,)).rowcount)


def _hashed(token: str) -> str:
    # It is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
