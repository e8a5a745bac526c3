"""Streamable HTTP, for those who have a token that is bound to this server."""

import asyncio
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mcp_types as types
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from carl.bridges.guard import Guard, turned_away
from carl.bridges.mcp import server
from carl.bridges.mcp.connection import Connection, Terms
from carl.bridges.mcp.roster import IDLE_SECONDS, Key, Roster
from carl.runtime import bodies, trust
from carl.runtime.access.audiences import canonical
from carl.runtime.listening import Listener
from carl.runtime.operation import Context, Event
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, InputError

PATH = "/mcp"
NAMING_HEADER = "carl-connection"
_KEY = "carl.connection"


def serve(
    context: Context,
    terms: Terms,
    at: tuple[str, int],
    public: str | None,
    tls: tuple[Path, Path] | None,
) -> dict[str, Any]:
    with Listener("carl.mcp", at, tls) as listener, closing(Roster(context, terms)) as roster:
        if not public and ip_address(urlsplit(listener.url).hostname or "").is_unspecified:
            message = f"A token is bound to one URL, and {at[0]} is every address."
            raise InputError("carl.usage.invalid", message, "Pass --url https://NAME:PORT/mcp.")
        url = canonical(public or listener.url + PATH)
        message = "Without TLS, tokens and every request cross the network in the clear."
        listener.warn_if_in_the_clear(context, message)
        app = _Guarded(context, terms, roster, url, listener.url)
        context.emit(Event("info", f"For a token: carl identity issue NAME --server {url}"))
        listener.url = url
        listener.serve(context, app, roster.tend)
    return {"url": url, "connections": roster.connections, "calls": roster.calls}


class _Guarded:
    """Host and Origin, then the token, before the SDK reads a byte of the body."""

    def __init__(self, context: Context, terms: Terms, roster: Roster, url: str, own: str) -> None:
        self._server, self._roster = context, roster
        project = trust.folder_of(terms.folder)
        self._guard = Guard("carl.mcp", url, own, project, subfolders=True)
        self._sdk = sdk = server.Methods(context, terms, self._connection).sdk
        sdk.add_request_handler("server/discover", types.RequestParams, self._discover)
        self._app = sdk.streamable_http_app(
            streamable_http_path=urlsplit(url).path or "/",
            max_request_body_size=bodies.LARGEST,
            session_idle_timeout=IDLE_SECONDS,
            # The guard has seen to that.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )

    def _connection(self, request: server.Request) -> Connection:
        assert request.request
        if not (key := request.request.scope[_KEY]).name:
            raise InputError(
                "carl.mcp.unnamed",
                "Nothing tells this stateless client from the others of its token.",
                "Send the header Carl-Connection, with a value of its own, or open a session.",
            )
        return self._roster.of(key)

    async def _discover(self, request: server.Request, params: object) -> types.DiscoverResult:
        """Nothing tells stateless clients apart, so one that gives no name is sent to a session."""
        assert request.request
        is_named = request.request.scope[_KEY].name
        return types.DiscoverResult(
            supported_versions=[
                *(MODERN_PROTOCOL_VERSIONS if is_named else HANDSHAKE_PROTOCOL_VERSIONS)
            ],
            capabilities=self._sdk.get_capabilities(protocol_version=request.protocol_version),
            instructions=self._sdk.instructions,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            self._guard.check_names(request)
            given = request.headers.get("authorization")
            who, _ = await asyncio.to_thread(self._guard.caller, given)
        except CarlError as error:
            return await turned_away(error)(scope, receive, send)
        # The SDK lets only the token that began a session use it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=str(who.id), scopes=[]))
        scope[_KEY] = key = _key(who, request)
        with self._roster.request(key):
            await self._until_stopped(scope, receive, send)
        if request.method == "DELETE" and key.kind == "session":
            await asyncio.to_thread(self._roster.end, key)
        return None

    async def _until_stopped(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A stream stays open for as long as its client likes, and the server would wait for it."""
        sent: list[Message] = []

        async def noting(message: Message) -> None:
            sent[:] = [message]
            await send(message)

        serving = asyncio.ensure_future(self._app(scope, receive, noting))
        try:
            while not (serving.done() or self._server.stop_requested):
                await asyncio.wait([serving], timeout=0.25)
        finally:
            serving.cancel()
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
        elif not sent:
            await Response(status_code=503)(scope, receive, send)
        elif sent[0].get("more_body", sent[0]["type"] == "http.response.start"):
            await send({"type": "http.response.body"})


def _key(who: Principal, request: Request) -> Key:
    headers = request.headers
    if headers.get("mcp-protocol-version") in (None, *HANDSHAKE_PROTOCOL_VERSIONS):
        return Key(who, "session", headers.get("mcp-session-id", ""))
    return Key(who, "named", headers.get(NAMING_HEADER, ""))
