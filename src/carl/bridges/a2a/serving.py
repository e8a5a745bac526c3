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
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from carl.autonomy.heartbeat import roster
from carl.bridges.a2a import cards, describing
from carl.bridges.a2a.handler import Handler
from carl.bridges.a2a.tasks import Caller
from carl.bridges.guard import Guard, turned_away
from carl.runtime import bodies
from carl.runtime.access import tokens
from carl.runtime.access.audiences import canonical
from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.listening import Listener
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, InputError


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
        listener.warn_if_in_the_clear(context, "Tokens can be read on the way.")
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
        self._app, self._project, self._most_open = app, project, most_open
        self._guard = Guard("carl.a2a", url, local, project)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._guard.check_names(request)
            if scope["path"] != AGENT_CARD_WELL_KNOWN_PATH:
                admit = partial(self._caller, request.headers.get("authorization"))
                scope["carl"] = {"admit": admit, "caller": await asyncio.to_thread(admit)}
                receive = bodies.given_back(await bodies.read(request, "carl.a2a"), receive)
        except CarlError as error:
            return await turned_away(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _caller(self, authorization: str | None) -> Caller:
        who, token = self._guard.caller(authorization)
        assert who.id
        return Caller(who.id, token, self._project, self._most_open)
