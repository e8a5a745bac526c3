"""What stands before every route: who is calling, how often, and with how much."""

import base64
import binascii
from typing import Annotated

from fastapi import Depends, Header, Request
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from carl.bridges.camp import answers, tokens
from carl.bridges.camp.accounts import Member
from carl.bridges.camp.limits import Limiter
from carl.bridges.camp.store import Camp
from carl.bridges.camp.tokens import Holder, Kind
from carl.runtime import bodies
from carl_core.errors import CarlError, Refused
from carl_core.retry import Transient

HEALTH, KEYS = "/api/health", "/.well-known/carl-camp-jwks.json"
AUTHORIZE, TOKEN, LOGOUT = (f"/api/auth/{each}" for each in ("authorize", "token", "logout"))
_TAKES: dict[str, tuple[Kind, ...]] = {
    AUTHORIZE: ("login",),
    TOKEN: ("login", "code", "refresh"),
    LOGOUT: ("access", "refresh"),
}
"""Every other path, known or not, takes an access token."""


class Guard:
    """Being middleware, it can't be forgotten by a route, and it runs before a body is read."""

    def __init__(self, app: ASGIApp, camp: Camp, a_minute: int) -> None:
        self._app, self._camp = app, camp
        self._members, self._open = Limiter(a_minute), Limiter(a_minute)
        self._strangers = Limiter(max(1, a_minute // 10))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request = Request(scope, receive)
        try:
            request.state.holder = await run_in_threadpool(self._admit, request)
            body = await bodies.read(request, "carl.camp") if request.state.holder else b""
        except CarlError as error:
            scheme = 'Basic realm="CARL camp"' if scope["path"] == AUTHORIZE else "Bearer"
            return await answers.of_error(error, scheme)(scope, receive, send)
        return await self._app(scope, bodies.given_back(body, receive), send)

    def _admit(self, request: Request) -> Holder | None:
        path, address = request.scope["path"], request.client.host if request.client else ""
        if path in (HEALTH, KEYS):
            self._open.take(address)
            return None
        if found := self._holder(request.headers.get("authorization", ""), path):
            self._members.take(found.member.id)
            return found
        refusal = (
            answers.UNAUTHENTICATED,
            "The camp doesn't know that token: it may have expired, or been revoked.",
            "Sign in with `carl camp login`. The camp's admin can make you a new token.",
        )
        try:
            self._strangers.take(address)
        except Transient as error:
            # It still says why, so that a member at a stranger's address can refresh their token.
            error.code, error.message, error.hint = refusal
            raise
        raise Refused(*refusal)

    def _holder(self, header: str, path: str) -> Holder | None:
        scheme, _, token = header.partition(" ")
        # A browser sends a password again unasked, so only the page that signs in takes one.
        if scheme.lower() != ("basic" if path == AUTHORIZE else "bearer"):
            return None
        if path == AUTHORIZE:
            try:
                token = base64.b64decode(token).decode(errors="replace").partition(":")[2]
            except (binascii.Error, ValueError):
                return None
        with self._camp.transaction() as db:
            return tokens.holder(db, token.strip(), *_TAKES.get(path, ("access",)))


def _holder(request: Request) -> Holder:
    found: Holder = request.state.holder
    return found


def _caller(request: Request) -> Member:
    return _holder(request).member


def _camp(request: Request) -> Camp:
    found: Camp = request.app.state.camp
    return found


async def _body(request: Request) -> bytes:
    return await request.body()


Raw = Annotated[bytes, Depends(_body)]
Bearer = Annotated[Holder, Depends(_holder)]
Caller = Annotated[Member, Depends(_caller)]
"""Every query of a route is scoped by its `org_id`."""
ThisCamp = Annotated[Camp, Depends(_camp)]
IdempotencyKey = Annotated[str, Header(alias="Idempotency-Key", min_length=1, max_length=200)]
