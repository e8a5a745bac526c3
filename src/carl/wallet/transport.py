"""One request and its answer, within a size and a time. It follows no redirect."""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import httpx2

from carl.runtime.addresses import is_loopback, is_private
from carl_core import __version__
from carl_core.breaker import Unreachable
from carl_core.errors import InputError

CONNECT_SECONDS = 10


class Unsent(Unreachable):
    """There was no connection, so none of the request has left."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    truncated: bool = False


def checked_url(given: str) -> httpx2.URL:
    try:
        url = httpx2.URL(given.strip())
        is_usable = url.scheme in ("http", "https") and url.host and not url.userinfo
        is_usable = is_usable and 0 < (1 if url.port is None else url.port) < 65536
        # As the resolver will, which takes no empty or overlong label.
        url.raw_host.decode().encode("idna")
    except (httpx2.InvalidURL, ValueError):
        is_usable = False
    if not is_usable:
        hint = "Write it as https://HOST/PATH, with no user or password."
        raise InputError("carl.url.invalid", "That isn't a URL that can be used.", hint)
    if url.scheme == "http" and not is_loopback(url.host):
        message = f"{url.host} isn't this machine, and over http a payment could be redirected."
        raise InputError("carl.wallet.tls_required", message, "Use https.")
    return url


def exchange(
    url: httpx2.URL,
    body: bytes | None,
    headers: Mapping[str, str],
    max_bytes: int,
    seconds: float,
    on_private: Callable[[], None] = lambda: None,
) -> Reply:
    """A GET, or with a JSON body a POST. `on_private` may raise before anything is sent."""

    def on_connection(event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            line = stack.enter_context(info["return_value"].get_extra_info("socket").dup())
            stack.callback(info["return_value"].close)
            if is_private(info["return_value"].get_extra_info("server_addr")[0]):
                on_private()
            # httpx2 times each read alone, so a server that drips could go on for ever.
            timer = threading.Timer(deadline - time.monotonic(), _shut, [line])
            stack.callback(timer.cancel)
            timer.start()

    sent = {"User-Agent": f"carl/{__version__}", "Accept": "*/*", "Accept-Encoding": "identity"}
    sent |= {"Content-Type": "application/json"} if body is not None else {}
    timeout = httpx2.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS)).as_dict()
    request = httpx2.Request(
        "GET" if body is None else "POST",
        url,
        headers={**sent, **headers},
        content=body,
        extensions={"timeout": timeout, "trace": on_connection},
    )
    # Loading the system's certificates is slow, and plain http has no use for them.
    trusted = True if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    deadline, received = time.monotonic() + seconds, bytearray()
    try:
        with ExitStack() as stack:
            # A bare transport has no proxies, cookies or redirects, and unpacks nothing.
            transport = stack.enter_context(httpx2.HTTPTransport(verify=trusted))
            response = stack.enter_context(closing(transport.handle_request(request)))
            for piece in response.iter_raw():
                received += piece
                if len(received) > max_bytes:
                    break
        # A body with no stated length looks whole when its socket is shut.
        if time.monotonic() >= deadline:
            raise TimeoutError
    except (httpx2.HTTPError, OSError) as error:
        kind = Unsent if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) else None
        why = f"none came in {seconds:g} s" if time.monotonic() >= deadline else str(error)
        message = f"No answer from {url.host}: {why.rstrip('.') or type(error).__name__}."
        hint = "Check the address and the network."
        raise (kind or Unreachable)("carl.wallet.unreachable", message, hint) from error
    cut = len(received) > max_bytes
    return Reply(response.status_code, response.headers, bytes(received[:max_bytes]), cut)


def _shut(line: socket.socket) -> None:
    # The answer may have ended at this very moment.
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
