"""The org's agent cards, by content hash."""

import json
import time
from typing import Annotated, Any

from fastapi import APIRouter, Path

from carl.bridges.a2a import cards
from carl.bridges.camp.guard import Caller, Raw, ThisCamp
from carl_core.errors import InputError, Refused
from carl_core.files import to_json

router = APIRouter(prefix=cards.ROUTE)
Digest = Annotated[str, Path(pattern=f"^{cards.HASH}$")]
MOST_FOR_A_MEMBER = 1000
_ONE = "FROM cards WHERE org = ? AND hash = ?"


@router.get("")
def listing(camp: ThisCamp, caller: Caller) -> dict[str, Any]:
    query = """SELECT summary, members.name, published FROM cards
        JOIN members ON members.id = member WHERE cards.org = ? ORDER BY published DESC LIMIT ?"""
    with camp.transaction() as db:
        rows = db.execute(query, (caller.org_id, cards.MOST_LISTED)).fetchall()
    return {"cards": [json.loads(it) | {"member": by, "published": at} for it, by, at in rows]}


@router.get("/{digest}")
def one(camp: ThisCamp, caller: Caller, digest: Digest) -> Any:
    with camp.transaction() as db:
        row = db.execute(f"SELECT card {_ONE}", (caller.org_id, digest)).fetchone()
    if not row:
        raise _none(caller.org, digest)
    return json.loads(row[0])


@router.put("/{digest}")
def put(camp: ThisCamp, caller: Caller, digest: Digest, raw: Raw) -> dict[str, Any]:
    card = cards.checked(cards.decoded(raw))
    if card.hash != digest:
        raise cards.invalid("It doesn't have the hash under which it was sent.")
    key = (caller.org_id, digest)
    with camp.transaction() as db:
        if db.execute(f"SELECT 1 {_ONE}", key).fetchone():
            return {"hash": digest, "new": False}
        query = "SELECT count(*) FROM cards WHERE org = ? AND member = ?"
        if db.execute(query, (caller.org_id, caller.id)).fetchone()[0] >= MOST_FOR_A_MEMBER:
            message = f"A member may publish {MOST_FOR_A_MEMBER} cards."
            raise Refused(
                "carl.a2a.too_many", message, "Remove one: `carl agent remove camp:HASH`."
            )
        values = (*key, caller.id, to_json(card.summary()), to_json(card.document), time.time())
        db.execute("INSERT INTO cards VALUES (?, ?, ?, ?, ?, ?)", values)
    return {"hash": digest, "new": True}


@router.delete("/{digest}")
def remove(camp: ThisCamp, caller: Caller, digest: Digest) -> dict[str, Any]:
    key = (caller.org_id, digest)
    with camp.transaction() as db:
        if not (row := db.execute(f"SELECT member {_ONE}", key).fetchone()):
            raise _none(caller.org, digest)
        if row[0] != caller.id and not caller.is_admin:
            message = "Only the member who published a card, or an admin, removes it."
            raise Refused("carl.a2a.not_yours", message, "`carl agent list` says who that was.")
        db.execute(f"DELETE {_ONE}", key)
    return {"hash": digest}


def _none(org: str, digest: str) -> InputError:
    message = f"{org} has no card {digest[:12]}."
    return InputError("carl.a2a.not_found", message, "See `carl agent list`.")
