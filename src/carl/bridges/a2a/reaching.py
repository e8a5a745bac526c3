"""The line to another agent: to the address that was checked, with a token only if it is due."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Collection

import httpx2

from carl.bridges.a2a import cards
from carl.bridges.a2a.cards import Card
from carl.camp.session import is_loopback
from carl.handles.data import fetching
from carl.handles.data.addresses import plain_host, reachable
from carl.handles.secrets import using
from carl.handles.table import holder
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError, Refused
from carl_core.redaction import excerpt

LARGEST_ANSWER = 4 << 20


def line_to(
    context: Context, card: Card, meant: str | None, secret: str | None, allowed: Collection[str]
) -> "Line":
    """`meant` is the origin that the person named. A card may point anywhere."""
    if card.interface.get("protocolBinding") not in cards.BINDINGS:
        message = f"{card.name!r} offers neither {' nor '.join(cards.BINDINGS)}."
        raise InputError("carl.a2a.unsupported", message, "Ask its owner for one of them.")
    url, origin = fetching.parsed(card.url), cards.origin_of(card.url)
    context.require(fetching.use_of(url, allowed))
    if (meant or "").startswith("https:") and url.scheme == "http":
        message = f"The card came over https, and points to plain http at {url.host}."
        raise Refused("carl.url.downgraded", message, "If you trust that, give the http URL.")
    if secret is None:
        return Line(url, allowed, None)
    if not meant or _loopback_as_one(meant) != _loopback_as_one(origin):
        why = f"is from {meant}" if meant else "was registered by an agent"
        message = f"The card {why}, and points to {excerpt(origin, 200)}, so no token is sent."
        hint = "If the token is for that address, give it as the URL."
        context.warn_of(CarlError("carl.a2a.token_withheld", message, hint))
        return Line(url, allowed, None)
    if url.scheme == "http" and not is_loopback(card.url):
        message = f"{url.host} isn't this machine, and over http the token could be read."
        raise InputError("carl.a2a.tls_required", message, "Use https, or tunnel with `ssh -L`.")
    return Line(url, allowed, _token(context, secret, origin))


def _token(context: Context, secret: str, origin: str) -> str:
    handle = using.VAULT.find(using.resolve(secret), holder(context))
    bound = (handle.value or {}).get("origin") or origin
    if _loopback_as_one(bound) != _loopback_as_one(origin):
        message = f"{handle.label} belongs to {bound}, and this agent is at {origin}."
        raise Refused("carl.secret.wrong_origin", message, "Name this agent's own token.")
    token = using.reveal(context, handle.ref, "agent.send").strip()
    if not (token.isascii() and token.isprintable()):
        message = "That secret can't be a bearer token, which is one line of ASCII."
        raise InputError("carl.secret.invalid", message, "Store the token alone.")
    return token


def _loopback_as_one(origin: str) -> str:
    return origin.replace("://localhost:", "://127.0.0.1:")


class Line(httpx2.AsyncBaseTransport):
    """To one origin. It has no proxies, cookies or .netrc, and follows no redirect."""

    def __init__(self, url: httpx2.URL, allowed: Collection[str], token: str | None) -> None:
        self._url, self._allowed, self._token = url, allowed, token
        trusted = True if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._inner = httpx2.AsyncHTTPTransport(verify=trusted)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
            raise self._failed("asked for a request to another host")
        headers = request.headers.copy()
        headers["Accept-Encoding"] = "identity"
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        extensions = {**request.extensions, "sni_hostname": plain_host(url.raw_host.decode())[0]}
        addresses = await asyncio.to_thread(reachable, url.raw_host.decode(), self._allowed)
        while True:
            pinned = httpx2.Request(
                request.method,
                url.copy_with(host=addresses.pop(0)),
                headers=headers,
                stream=request.stream,
                extensions=extensions,
            )
            try:
                return await self._checked(await self._inner.handle_async_request(pinned))
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if not addresses:
                    raise

    async def _checked(self, response: httpx2.Response) -> httpx2.Response:
        status = response.status_code
        fault: CarlError | None = None
        if status in (401, 403):
            hint = "Check that it is in date, and for that server."
            hint = hint if self._token else "Store one (`carl secret set`), and pass --secret NAME."
            what = "refuses the token" if self._token else "wants a token"
            fault = Refused("carl.a2a.unauthenticated", f"{self._url.host} {what}.", hint)
        elif 300 <= status < 400:
            fault = self._failed("redirects, and neither a task nor a token follows a redirect")
        elif response.headers.get("content-encoding", "identity") != "identity":
            fault = self._failed("compresses its answer unasked, so its size can't be bounded")
        if fault:
            await response.aclose()
            raise fault
        return httpx2.Response(status, headers=response.headers, stream=_Bounded(response))

    def _failed(self, what: str) -> CarlError:
        return CarlError("carl.a2a.failed", f"{self._url.host} {what}.", "Tell its owner.")

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._response.aiter_raw():
            if (size := size + len(piece)) > LARGEST_ANSWER:
                message = "The agent's answer is over 4 MiB."
                raise CarlError("carl.a2a.too_large", message, "Ask it for less.")
            yield piece

    async def aclose(self) -> None:
        await self._response.aclose()
