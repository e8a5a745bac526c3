"""The caller's signed entitlements, and the public keys that check them."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from carl.bridges.camp.guard import KEYS, Caller, ThisCamp
from carl.bridges.camp.signing import keys
from carl.camp.entitlements.tokens import LIFE, ROUTE

router = APIRouter()
# A proxy that kept either would hide a downgrade or a rotation.
_UNCACHED = {"Cache-Control": "no-store"}


@router.get(ROUTE)
def entitlements(camp: ThisCamp, caller: Caller) -> Response:
    answer = {"token": keys.token_for(camp, caller), "expires_in": LIFE}
    return JSONResponse(answer, headers=_UNCACHED)


@router.get(KEYS)
def public_keys(camp: ThisCamp) -> Response:
    return JSONResponse(keys.published(camp), headers=_UNCACHED)
