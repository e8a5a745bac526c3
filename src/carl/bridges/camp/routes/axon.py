"""Signals in, and activity out."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from carl.bridges.camp import activity, ledgers
from carl.bridges.camp.guard import Caller, ThisCamp
from carl_core.files import to_json

router = APIRouter()
Filter = Annotated[str | None, Query(max_length=200)]


class Batch(BaseModel):
    format: Literal[1]
    signals: Annotated[list[activity.Signal], Field(max_length=1000)]


@router.post("/api/axon/ingest")
def ingest(camp: ThisCamp, caller: Caller, batch: Batch) -> dict[str, int]:
    with camp.transaction() as db:
        new = sum(activity.ingest(db, caller, signal) for signal in batch.signals)
    return {"accepted": new, "duplicates": len(batch.signals) - new}


@router.get("/api/axon/activity")
def show_activity(
    camp: ThisCamp,
    caller: Caller,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    step: Filter = None,
    member: Filter = None,
    actor: Filter = None,
    action: Filter = None,
    outcome: Filter = None,
    chain: Filter = None,
) -> Response:
    tests = {"actor GLOB ?": actor, "action GLOB ?": action, "outcome = ?": outcome}
    wanted = {
        it: value for it, value in (tests | {"chain = ?": chain}).items() if value is not None
    }
    with camp.transaction() as db:
        visible = activity.visible(db, caller, member)
        if step is None:
            steps = activity.latest(db, visible | wanted, limit)
        else:
            steps = [activity.one(db, visible | wanted, step)]
        machines = ledgers.described(db, visible) if chain is None else []
    scope = "org" if caller.is_admin else "member"
    found = {"org": caller.org, "scope": scope, "steps": steps, "ledgers": machines}
    # In ASCII, since a step may hold text that UTF-8 can't.
    return Response(to_json(found), media_type="application/json")
