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
MOST_LISTED = 2000


@router.get("")
def listing(camp: ThisCamp, caller: Caller) -> dict[str, Any]:
    query = """SELECT summary, members.name, published FROM cards
        JOIN members ON members.id = member WHERE cards.org = ? ORDER BY published DESC LIMIT ?"""
    with camp.transaction() as db:
        rows = db.execute(query, (caller.org_id, MOST_LISTED)).fetchall()
    return {"cards": [json.loads(it) | {"member": by, "published": at} for it, by, at in rows]}


@router.get("/{digest}")
def one(camp: ThisCamp, caller: Caller, digest: Digest) -> Any:
    with camp.transaction() as db:
        query = "SELECT card FROM cards WHERE org = ? AND hash = ?"
        row = db.execute(query, (caller.org_id, digest)).fetchone()
    if not row:
        message = f"{caller.org} has no card {digest[:12]}."
        raise InputError("carl.a2a.not_found", message, "See `carl agent list`.")
    return json.loads(row[0])


@router.put("/{digest}")
def put(camp: ThisCamp, caller: Caller, digest: Digest, raw: Raw) -> dict[str, Any]:
    card = cards.checked(cards.decoded(raw))
    if card.hash != digest:
        raise cards.invalid("It doesn't have the hash under which it was sent.")
    key = (caller.org_id, digest)
    with camp.transaction() as db:
        if db.execute("SELECT 1 FROM cards WHERE org = ? AND hash = ?", key).fetchone():
            return {"hash": digest, "new": False}
        query = "SELECT count(*) FROM cards WHERE org = ? AND member = ?"
        if db.execute(query, (caller.org_id, caller.id)).fetchone()[0] >= MOST_FOR_A_MEMBER:
            message = f"A member may publish {MOST_FOR_A_MEMBER} cards."
            raise Refused("carl.a2a.too_many", message, "Keep it with --local-only.")
        values = (*key, caller.id, to_json(card.summary()), to_json(card.document), time.time())
        db.execute("INSERT INTO cards VALUES (?, ?, ?, ?, ?, ?)", values)
    return {"hash": digest, "new": True}
