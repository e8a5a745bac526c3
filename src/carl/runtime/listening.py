"""Serving an ASGI application, until the command is stopped."""

import errno
import logging
import socket
import ssl
import threading
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, InputError
from carl_core.redaction import mask

SECONDS_TO_FINISH = 10


class Listener:
    """It takes its port at once. `family` begins its errors' codes, and names its logger."""

    def __init__(
        self, family: str, at: tuple[str, int], tls: tuple[Path, Path] | None = None
    ) -> None:
        self._family, self._tls = family, tls
        if tls:
            self._check(*tls)
        self._socket = self._bound(*at)
        address, port = ip_address(self._socket.getsockname()[0]), self._socket.getsockname()[1]
        host = f"[{address}]" if address.version == 6 else address
        self.url, self._is_loopback = f"http{'s' * bool(tls)}://{host}:{port}", address.is_loopback

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *fault: object) -> None:
        self._socket.close()

    def warn_if_in_the_clear(self, context: Context, message: str) -> None:
        if not (self._is_loopback or self._tls):
            hint = "Pass --tls-cert and --tls-key, or put a proxy that has TLS in front of it."
            context.warn_of(CarlError(f"{self._family}.no_tls", message, hint))

    def _check(self, certificate: Path, key: Path) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            message = f"TLS can't be set up: {error}."
            hint = "Give a PEM certificate, and its key with no passphrase."
            raise InputError(f"{self._family}.bad_tls", message, hint) from error

    def _bound(self, host: str, port: int) -> socket.socket:
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((host, port), family=family, backlog=512)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                message, hint = (
                    f"Port {port} is taken.",
                    "Stop what has it, or pass another --port.",
                )
                raise CarlError(f"{self._family}.port_taken", message, hint) from error
            message = f"Can't listen on {host}, port {port}: {error}."
            hint = "Pass an address of this machine as --host, and a --port above 1023."
            raise InputError(f"{self._family}.cannot_listen", message, hint) from error
        # Connections inherit it. Without it, each answer on a kept one waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def serve(
        self, context: Context, app: Any, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`meanwhile` is called ten times a second, in this thread."""
        server, told = self._server(app), _Telling(context, f"{self._family}.failed")
        context.emit(Event("info", f"Serving {self.url}", {"url": self.url}))
        context.emit(Event("activity", "Ctrl-C stops it."))
        # Off the main thread, uvicorn leaves the signals to the front door.
        thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        for name in ("uvicorn.error", self._family):
            logging.getLogger(name).addHandler(told)
        thread.start()
        try:
            while thread.is_alive() and not context.stop_requested:
                meanwhile()
                thread.join(0.1)
        finally:
            server.should_exit = True
            while thread.is_alive():
                thread.join(1)
                if self._tls and not server.server_state.tasks:
                    # An idle client doesn't answer TLS's goodbye, and would be waited for.
                    server.server_state.connections.clear()
            for name in ("uvicorn.error", self._family):
                logging.getLogger(name).removeHandler(told)
        if not context.stop_requested:
            message = "The server ended by itself."
            raise CarlError(f"{self._family}.failed", message, "See the lines above.")

    def _server(self, app: Any) -> Any:
        import uvicorn

        certificate, key = self._tls or (None, None)
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="on",
            ws="none",
            # Or anyone could choose the address by which they are counted.
            proxy_headers=False,
            timeout_graceful_shutdown=SECONDS_TO_FINISH,
        )
        config.load()
        return uvicorn.Server(config)


class _Telling(logging.Handler):
    def __init__(self, context: Context, code: str) -> None:
        super().__init__(logging.WARNING)
        self._emit, self._code = context.emit, code

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(Event("warning", mask(self.format(record)), {"code": self._code}))
