"""The server: an open card, and one endpoint behind a token that is bound to it."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from a2a.server.context import ServerCallContext
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from carl.autonomy.heartbeat import roster
from carl.bridges import bearer
from carl.bridges.a2a import cards, describing
from carl.bridges.a2a.handler import Handler
from carl.bridges.a2a.tasks import Caller
from carl.runtime.access import tokens
from carl.runtime.access.audiences import canonical
from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.listening import Listener
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, InputError, Refused

LARGEST_BODY = 4 << 20
_STATUS = {"carl.a2a.wrong_host": 421, "carl.a2a.wrong_origin": 403, "carl.a2a.too_large": 413}


def serve(
    context: Context,
    at: tuple[str, int],
    tls: tuple[Path, Path] | None,
    public: str | None,
    name: str,
    most_open: int,
) -> str:
    if not tokens.can_bind(project := project_of(context)):
        message = f"No agent can be bound to {project}, which holds your whole home."
        raise InputError("carl.identity.invalid_target", message, "Run this in a project.")
    with Listener("carl.a2a", at, tls) as listener:
        if not public and urlsplit(listener.url).hostname in ("0.0.0.0", "::"):
            message = "A card and a token name one address, and this --host stands for all."
            raise InputError("carl.usage.invalid", message, "Pass --url https://HOST:PORT too.")
        url = canonical(public or listener.url)
        card = cards.checked(describing.own(name, url))
        if not (listener.is_loopback or tls):
            hint = "Pass --tls-cert and --tls-key, or put a proxy that has TLS in front of it."
            context.warn_of(CarlError("carl.a2a.no_tls", "Tokens can be read on the way.", hint))
        _tell(context, project, url)
        # The SDK logs each bad request, in its sender's words. The sender is told already.
        logging.getLogger("a2a").addHandler(logging.NullHandler())
        handler = Handler(lambda: context.stop_requested)
        routes = [
            *create_agent_card_routes(describing.as_message(card.document)),
            *create_jsonrpc_routes(handler, "/", _WithCaller()),
        ]
        app = _Guard(Starlette(routes=routes), url, listener.url, project, most_open)
        listener.serve(context, app)
    return url


def _tell(context: Context, project: Path, url: str) -> None:
    how = f"`carl identity issue NAME --server {url}`"
    context.emit(Event("info", f"Tasks become notes of {project}. A caller needs a token: {how}."))
    with transaction() as db:
        working = roster.working(db, project.as_uri())
    if not working:
        message = "No heartbeat is running, so tasks are taken, but nothing works them yet."
        hint = "`carl heartbeat start` starts one."
        context.warn_of(CarlError("carl.a2a.no_heartbeat", message, hint))


class _WithCaller(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state.update(request.scope["carl"], has_left=request.is_disconnected)
        return context


class _Guard:
    """Every path but the card's wants a token, before its body is read."""

    def __init__(self, app: ASGIApp, url: str, local: str, project: Path, most_open: int) -> None:
        self._app, self._url, self._project, self._most_open = app, url, project, most_open
        self._origins = {cards.origin_of(canonical(each)) for each in (url, local)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, unread = Request(scope, receive), list[Message]()
        try:
            self._check_names(request)
            if scope["path"] != AGENT_CARD_WELL_KNOWN_PATH:
                admit = partial(self._caller, request.headers.get("authorization"))
                scope["carl"] = {"admit": admit, "caller": await asyncio.to_thread(admit)}
                unread.append({"type": "http.request", "body": await _whole_body(request)})
        except (InputError, Refused) as error:
            status = _STATUS.get(error.code, 401 if isinstance(error, Refused) else 400)
            asks = isinstance(error, Refused) and status == 401 and bearer.challenge(error)
            headers = {"WWW-Authenticate": asks} if asks else {}
            answer = JSONResponse({"error": error.to_dict()}, status, headers)
            return await answer(scope, receive, send)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _check_names(self, request: Request) -> None:
        """A web page can point a name of its own at this machine."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not any(self._is_ours(f"{scheme}://{host}") for scheme in ("http", "https")):
            message, hint = "This server doesn't go by that name.", "Its owner can pass --url."
            raise Refused("carl.a2a.wrong_host", message, hint)
        if origin is not None and not self._is_ours(origin):
            raise Refused("carl.a2a.wrong_origin", "No other site's page may call this server.")

    def _is_ours(self, url: str) -> bool:
        try:
            return cards.origin_of(canonical(url)) in self._origins
        except InputError:
            return False

    def _caller(self, authorization: str | None) -> Caller:
        who, token = bearer.from_header(authorization, self._url)
        if who.project != self._project or not who.id:
            message = "The bearer token is for another project than this server's."
            raise Refused("carl.identity.invalid_target", message, "Issue one in that project.")
        return Caller(who.id, token, self._project, self._most_open)


async def _whole_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > LARGEST_BODY:
                raise InputError("carl.a2a.too_large", "A request is at most 4 MiB.", "Send less.")
    except ClientDisconnect as error:
        raise InputError("carl.a2a.cut_off", "The request broke off.", "Send it again.") from error
    return bytes(body)
