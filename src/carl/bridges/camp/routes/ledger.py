"""Blocks in. A batch is kept whole or not at all, and is acknowledged only once it is on disk."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from carl.bridges.camp import ledgers
from carl.bridges.camp.activity import Digest
from carl.bridges.camp.guard import Caller, ThisCamp
from carl.bridges.camp.store import issuer
from carl_core.errors import Refused

router = APIRouter()


class Batch(BaseModel):
    format: Literal[1]
    key: Digest
    blocks: Annotated[list[ledgers.Sent], Field(max_length=1000)]


@router.post("/api/ledger/append")
def append(camp: ThisCamp, caller: Caller, batch: Batch) -> dict[str, int]:
    with camp.transaction() as db:
        account = f"{issuer(db)}/{caller.org_id}/{caller.id}"
    # Signatures take time, so they are checked while the database is free.
    blocks = [ledgers.check(sent, batch.key, account) for sent in batch.blocks]
    try:
        with camp.transaction() as db:
            new = sum(map(ledgers.Ledger(db, caller, batch.key).add, blocks))
    except Refused as fork:
        with camp.transaction() as db:
            ledgers.Ledger(db, caller, batch.key).note(forked_at=fork.context["block"])
        raise
    return {"accepted": new, "duplicates": len(blocks) - new}


@router.get("/api/ledger/held")
def held(camp: ThisCamp, caller: Caller, key: Annotated[Digest, Query()]) -> dict[str, Any]:
    with camp.transaction() as db:
        return {"held": ledgers.Ledger(db, caller, key).held()}
