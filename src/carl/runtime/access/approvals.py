"""Requests that wait for someone else's yes. A yes is good for that one call, once."""

import json
import time
from collections.abc import Sequence
from typing import Any

from carl.runtime.database import transaction
from carl.runtime.principal import Principal
from carl_core.errors import InputError, Refused
from carl_core.files import to_json
from carl_core.steps import new_id

LIFETIME = 24 * 3600
HAND_OVER_LIFETIME = 300
_COLUMNS = "id, status, expires, request, decided_by, comment"


def _described(row: Sequence[Any]) -> dict[str, Any]:
    id, status, expires, request, decided_by, comment = row
    lapsed = status in ("pending", "approved") and expires < time.time()
    return {
        "id": id,
        "status": "expired" if lapsed else status,
        **json.loads(request),
        "expires": expires,
        "decided_by": decided_by,
        "comment": comment,
    }


def take(digests: Sequence[str]) -> dict[str, Any] | None:
    """The answer to one of these requests. A yes is used up; a no stands until it lapses."""
    query = f"""SELECT {_COLUMNS} FROM approvals
        WHERE digest = ? AND status IN ('approved', 'rejected') AND expires > ? ORDER BY status"""
    with transaction() as db:
        for digest in digests:
            if row := db.execute(query, (digest, time.time())).fetchone():
                using = "UPDATE approvals SET status = 'used' WHERE id = ? AND status = 'approved'"
                db.execute(using, (row[0],))
                return _described(row)
    return None


def open_request(digest: str, request: dict[str, Any]) -> dict[str, Any]:
    """Asking twice makes one request."""
    waiting = f"SELECT {_COLUMNS} FROM approvals WHERE digest=? AND status='pending' AND expires>?"
    with transaction() as db:
        if not (row := db.execute(waiting, (digest, time.time())).fetchone()):
            row = (new_id(), "pending", time.time() + LIFETIME, to_json(request), None, None)
            db.execute(
                f"INSERT INTO approvals (digest, {_COLUMNS}) VALUES (?,?,?,?,?,?,?)", (digest, *row)
            )
    return _described(row)


def hand_over(digest: str, request: dict[str, Any], approval: dict[str, Any]) -> None:
    expires, comment = time.time() + HAND_OVER_LIFETIME, f"Continues {approval['id']}."
    row = (digest, new_id(), "approved", expires, to_json(request), approval["decided_by"], comment)
    with transaction() as db:
        db.execute(f"INSERT INTO approvals (digest, {_COLUMNS}) VALUES (?,?,?,?,?,?,?)", row)


def renew(id: str) -> None:
    """A note may wait for days, and then for a heartbeat. The answer is still for those files."""
    query = "UPDATE approvals SET expires = ? WHERE id = ? AND status = 'pending'"
    with transaction() as db:
        db.execute(query, (time.time() + LIFETIME, id))


def withdraw(id: str) -> None:
    with transaction() as db:
        db.execute("UPDATE approvals SET expires = ? WHERE id = ?", (time.time(), id))


def lapse_rejections(session: str) -> None:
    """So that the session's agent may ask again."""
    query = """UPDATE approvals SET expires = :now WHERE status = 'rejected' AND expires > :now
        AND json_extract(request, '$.session') = :session"""
    with transaction() as db:
        db.execute(query, {"now": time.time(), "session": session})


def requests() -> list[dict[str, Any]]:
    """Newest first."""
    with transaction() as db:
        rows = db.execute(f"SELECT {_COLUMNS} FROM approvals ORDER BY rowid DESC").fetchall()
    return [_described(row) for row in rows]


def is_one_party(who: Principal, actor: str, session: str | None) -> bool:
    """An agent and its delegates are one party, and so are the agents of one session."""
    same_name = actor.partition("/")[0] == who.label.partition("/")[0]
    return same_name or (who.is_agent and who.session == session)


def decide(
    request: dict[str, Any], by: Principal, *, approved: bool, comment: str | None
) -> dict[str, Any]:
    if approved and is_one_party(by, request["actor"], request["session"]):
        raise Refused(
            "carl.approval.own_request",
            f"Request {request['id']} is {by.name}'s own, and nobody approves their own request.",
            "Someone else must approve it, or the policy must allow it outright.",
        )
    status = "approved" if approved else "rejected"
    # The person may change their mind, until the approval has been used.
    open_to = ("pending",) * 3 if by.is_agent else ("pending", "approved", "rejected")
    with transaction() as db:
        changed = db.execute(
            "UPDATE approvals SET status = ?, decided_by = ?, comment = ? "
            "WHERE id = ? AND status IN (?, ?, ?) AND expires > ?",
            (status, by.label, comment, request["id"], *open_to, time.time()),
        ).rowcount
    if not changed:
        raise InputError(
            "carl.approval.closed",
            f"Request {request['id']} is no longer open: it is {request['status']}.",
            "The agent can ask again. `carl approval list` shows what is waiting.",
        )
    return request | {"status": status, "decided_by": by.label, "comment": comment}
