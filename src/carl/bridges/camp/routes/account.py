"""Health, and the caller's own account."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from carl.bridges.camp import credits
from carl.bridges.camp.guard import HEALTH, Caller, ThisCamp

router = APIRouter()


@router.get(HEALTH)
def health() -> dict[str, Any]:
    return {"ok": True, "service": "carl-camp"}


@router.get("/api/account")
def account(camp: ThisCamp, caller: Caller) -> dict[str, Any]:
    with camp.transaction() as db:
        return vars(caller) | {"credits": credits.balance(db, caller.org_id)}


@router.get("/api/credits")
def show_credits(
    camp: ThisCamp, caller: Caller, limit: Annotated[int, Query(ge=1, le=1000)] = 20
) -> dict[str, Any]:
    with camp.transaction() as db:
        held, changes = (
            credits.balance(db, caller.org_id),
            credits.history(db, caller.org_id, limit),
        )
    return {"org": caller.org, "credits": held, "changes": changes}
