"""The connection to one provider. Its key goes to that address alone, and no other key does."""

import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from carl.llm import faults
from carl.llm.backend import Call
from carl.llm.choosing import Choice
from carl.runtime.addresses import is_loopback
from carl_core.errors import CarlError

TIMEOUT = httpx2.Timeout(900, connect=10)
"""A long prompt on a CPU is minutes of silence."""
LIST_TIMEOUT = httpx2.Timeout(20, connect=10)
PLAIN_HEADERS = {"accept", "accept-encoding", "connection", "host", "user-agent"}
PLAIN_HEADERS |= {"content-length", "content-type"}


class Link:
    def __init__(self, choice: Choice, key: str | None) -> None:
        self.choice, self.key = choice, key
        self._sockets: list[socket.socket] = []
        self._call = Call()
        # A proxy from the environment would reach its own machine, not this one.
        self.http = httpx2.Client(
            timeout=TIMEOUT, follow_redirects=False, trust_env=not is_loopback(choice.host)
        )
        # Through a proxy object, so that the client doesn't keep its link alive.
        weak = weakref.proxy(self)
        self.http.event_hooks = {"request": [lambda request: weak._prepare(request)]}
        weakref.finalize(self, self.http.close)

    def _prepare(self, request: httpx2.Request) -> None:
        if self.choice.provider not in ("anthropic", "openai") or self.choice.own_key:
            # The SDK adds an organisation and custom headers that are meant for its maker.
            for name in set(request.headers) - PLAIN_HEADERS - {"anthropic-version"}:
                del request.headers[name]
            if self.choice.provider == "anthropic":
                request.headers["x-api-key"] = self.key or "none"
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"
        else:
            request.headers.pop("authorization", None)
        call = self._call

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith(("connect_tcp.complete", "start_tls.complete")):
                self._sockets.append(info["return_value"].get_extra_info("socket"))
            elif event.endswith("send_request_body.started") and info["request"].method == b"POST":
                call.poll()
                call.billable = True

        request.extensions["trace"] = trace

    def hang_up(self) -> None:
        """Closing a socket doesn't wake a thread that is reading it. Shutting it down does."""
        while self._sockets:
            # It may be closed already.
            with suppress(OSError):
                socket.socket.shutdown(self._sockets.pop(), socket.SHUT_RDWR)

    @contextmanager
    def calling(self, call: Call, sdk_error: type[Exception]) -> Iterator[None]:
        """Whatever goes wrong inside comes out as an error that says what to do."""
        self._call = call
        try:
            yield
        except (sdk_error, httpx2.HTTPError) as error:
            response = getattr(error, "response", None)
            if response is not None and not response.is_success:
                call.billable = False
            raise faults.explained(self.choice, error) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise faults.unreadable(self.choice, repr(error)) from error

    def page(self, url: str, body: object = None) -> dict[str, Any]:
        """What a server tells of itself. Empty if it has no such page."""
        with self.calling(Call(), httpx2.HTTPError):
            response = self.http.request("GET" if body is None else "POST", url, json=body)
            if response.status_code == 503:
                # llama.cpp, while it loads its model.
                response.raise_for_status()
        found = _json(response)
        return found if isinstance(found, dict) else {}

    def listing(self, url: str) -> object:
        """Its models, in whatever form. A gateway may fail at this in any way, and still chat."""
        is_gateway, headers = self.choice.key_name and not self.choice.is_hosted, {}
        if self.choice.provider == "anthropic":
            headers = {"anthropic-version": "2023-06-01", "x-api-key": self.key or "none"}
        with self.calling(Call(), httpx2.HTTPError):
            try:
                response = self.http.get(url, headers=headers, timeout=LIST_TIMEOUT)
            except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.ReadTimeout):
                if not is_gateway:
                    raise
                return None
            if response.status_code == 503 and (not is_gateway or "Loading model" in response.text):
                response.raise_for_status()
        return _json(response)

    def refusal_of(self, url: str) -> CarlError | None:
        """Why a page was empty, if that is the user's to mend."""
        with self.calling(Call(), httpx2.HTTPError):
            response = self.http.get(url)
        return faults.refused(self.choice, response) if response.status_code in (401, 403) else None


def _json(response: httpx2.Response) -> object:
    try:
        return response.json() if response.is_success else None
    except (ValueError, RecursionError):
        return None
