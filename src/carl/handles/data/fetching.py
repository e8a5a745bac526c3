"""Downloads. Each hop is checked, and the connection goes to the very address that was checked."""

import base64
import os
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import httpx2

from carl.handles.data.addresses import plain_host, reachable
from carl.runtime.operation import Context, Use
from carl_core import __version__
from carl_core.errors import CarlError, InputError, Refused

REDIRECTS = 10
CONNECT_SECONDS = 10
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def parsed(text: str, base: httpx2.URL | None = None) -> httpx2.URL:
    try:
        url = base.join(text) if base else httpx2.URL(text)
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ValueError("it needs http:// or https://, and a host")
        if not 0 <= (url.port or 0) < 65536:
            raise ValueError("its port is out of range")
    except (httpx2.InvalidURL, ValueError) as error:
        raise InputError(
            "carl.url.invalid",
            f"{'The URL that it redirects to' if base else 'That URL'} can't be opened: {error}.",
            "Give a URL such as https://example.org/rows.jsonl.",
        ) from error
    return url


def use_of(url: httpx2.URL, allowed: Collection[str]) -> Use:
    host, _ = plain_host(url.raw_host.decode())
    return Use("network", host=host, private=host in allowed)


def download(
    context: Context, text: str, allowed: Collection[str], max_bytes: int, seconds: float
) -> Iterator[bytes]:
    url, deadline = parsed(text), time.monotonic() + seconds
    if any(name.lower() in _PROXY_VARIABLES and value for name, value in os.environ.items()):
        context.warn_of(
            CarlError(
                "carl.url.proxy_ignored",
                "The proxy variables are ignored: behind a proxy, CARL can't check the address.",
                "If you need the proxy, download the file yourself and open that.",
            )
        )
    try:
        for _ in range(REDIRECTS + 1):
            context.require(use_of(url, allowed))
            with ExitStack() as stack:
                response = _get(url, allowed, deadline, stack)
                if not response.has_redirect_location:
                    yield from _body(response, url, max_bytes)
                    # A body with no stated length looks whole when its socket is shut.
                    if time.monotonic() >= deadline:
                        raise _timed_out(seconds)
                    return
                before, url = url, parsed(response.headers["location"], url)
            if (before.scheme, url.scheme) == ("https", "http"):
                raise Refused(
                    "carl.url.downgraded",
                    f"{before.host} redirects from https to plain http, at {url.host}.",
                    "If you trust that, open the http URL itself.",
                )
    except (httpx2.HTTPError, OSError) as error:
        if time.monotonic() >= deadline:
            raise _timed_out(seconds) from error
        raise _failed(f"Can't download from {url.host}: {error}.") from error
    raise _failed(f"It redirects more than {REDIRECTS} times.")


def _get(
    url: httpx2.URL, allowed: Collection[str], deadline: float, stack: ExitStack
) -> httpx2.Response:
    def cut_off_in_time(event: str, info: dict[str, Any]) -> None:
        # httpx2 times each read alone, so a server that drips could go on for ever.
        if event == "connection.connect_tcp.complete":
            line = stack.enter_context(info["return_value"].get_extra_info("socket").dup())
            timer = threading.Timer(deadline - time.monotonic(), _shut, [line])
            stack.callback(timer.cancel)
            timer.start()

    headers = {
        "Host": url.netloc.decode(),
        "User-Agent": f"carl/{__version__}",
        "Accept": "*/*",
        "Accept-Encoding": "identity",
    }
    if url.userinfo:
        login = base64.b64encode(f"{url.username}:{url.password}".encode())
        headers["Authorization"] = f"Basic {login.decode()}"
    addresses = reachable(url.raw_host.decode(), allowed)
    # A bare transport has no proxies, cookies, .netrc or redirects of its own.
    # Loading the system's certificates is slow, and plain http has no use for them.
    trusted = True if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    transport = stack.enter_context(httpx2.HTTPTransport(verify=trusted))
    while True:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        extensions = {
            "sni_hostname": plain_host(url.raw_host.decode())[0],
            "timeout": httpx2.Timeout(None, connect=min(left, CONNECT_SECONDS)).as_dict(),
            "trace": cut_off_in_time,
        }
        pinned = url.copy_with(host=addresses.pop(0))
        request = httpx2.Request("GET", pinned, headers=headers, extensions=extensions)
        try:
            return stack.enter_context(closing(transport.handle_request(request)))
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            if not addresses:
                raise


def _shut(line: socket.socket) -> None:
    # The download may have ended at this very moment.
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _body(response: httpx2.Response, url: httpx2.URL, max_bytes: int) -> Iterator[bytes]:
    if not response.is_success:
        raise _failed(f"{url.host} answered with status {response.status_code}.")
    too_large = InputError(
        "carl.handle.too_large",
        f"The download is larger than the limit of {max_bytes} bytes.",
        "If you expect that much, raise --max-bytes.",
    )
    stated, size = response.headers.get("content-length", ""), 0
    if stated.isdecimal() and int(stated) > max_bytes:
        raise too_large
    # As sent: a server that compresses unasked gets no chance to unpack a bomb here.
    for chunk in response.iter_raw():
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


def _failed(message: str) -> CarlError:
    return CarlError("carl.url.failed", message, "Check the URL and the network.")


def _timed_out(seconds: float) -> CarlError:
    return CarlError(
        "carl.url.timed_out", f"The download took more than {seconds:g} s.", "Raise --timeout."
    )
