"""A page's only way out: a SOCKS5 proxy that holds each connection to the rules for URLs."""

import asyncio
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from carl.handles.data.addresses import plain_host, reachable
from carl.runtime.access.policy.judge import judge_for
from carl.runtime.operation import Use
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, Refused

CONNECT_SECONDS = 10
_GRANTED, _REFUSED = (bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0]) for code in (0, 2))


class Network:
    def __init__(
        self, principal: Principal, project: Path, tell: Callable[[str, CarlError], None]
    ) -> None:
        self._principal, self._project, self._tell = principal, project, tell
        self.operation = "browser.open"
        self.private: set[str] = set()
        self.admitted: set[str] = set()
        """Hosts that an operation named to the gate, so that any approval has been given."""
        self.reached: dict[str, None] = {}
        self._open: dict[StreamWriter, str] = {}

    async def listen(self) -> str:
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return f"socks5://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def check(self, host: str) -> None:
        if not (judge := judge_for(self._principal, self.operation, self._project)):
            return
        use = Use("network", host=host, private=host in self.private)
        if judge.enforce(use).verdict == "approval" and host not in self.admitted | self.private:
            raise Refused(
                "carl.policy.denied",
                f"The page tried to {judge.words(use)}, which needs approval.",
                "Navigate there directly, to ask for it.",
            )

    def review(self) -> None:
        """A connection may be kept for many requests, and the policy may change meanwhile."""
        for host in {*self._open.values()}:
            try:
                self.check(host)
            except CarlError as error:
                self._tell(host, error)
                for writer in [each for each, its in self._open.items() if its == host]:
                    writer.transport.abort()

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        # Either end may hang up at any time, which Chromium tells the page.
        with suppress(OSError, asyncio.IncompleteReadError):
            written, port = await _destination(reader, writer)
            try:
                host = plain_host(written)[0]
                far_reader, far_writer = await self._connect(host, written, port)
            except CarlError as error:
                self._tell(written, error)
                writer.write(_REFUSED)
            else:
                self._open[writer], self.reached[host] = host, None
                writer.write(_GRANTED)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
                del self._open[writer]
        writer.close()

    async def _connect(
        self, host: str, written: str, port: int
    ) -> tuple[StreamReader, StreamWriter]:
        # Before the name is looked up, since a look-up can carry data out too.
        self.check(host)
        try:
            *others, last = await asyncio.to_thread(reachable, written, {*self.private})
            for address in others:
                with suppress(OSError):
                    return await _dial(address, port)
            return await _dial(last, port)
        except OSError as error:
            raise CarlError(
                "carl.url.failed",
                f"Can't reach {host} on port {port}: {error.strerror or 'it does not answer'}.",
                "Check the URL and the network.",
            ) from error


async def _dial(address: str, port: int) -> tuple[StreamReader, StreamWriter]:
    return await asyncio.wait_for(asyncio.open_connection(address, port), CONNECT_SECONDS)


async def _destination(reader: StreamReader, writer: StreamWriter) -> tuple[str, int]:
    version, methods = await reader.readexactly(2)
    await reader.readexactly(methods)
    writer.write(b"\5\0")
    _, command, _, kind = await reader.readexactly(4)
    if (version, command) != (5, 1):
        raise ConnectionAbortedError
    if kind == 3:
        host = (await reader.readexactly(*await reader.readexactly(1))).decode("latin-1")
    else:
        family, size = (socket.AF_INET, 4) if kind == 1 else (socket.AF_INET6, 16)
        host = socket.inet_ntop(family, await reader.readexactly(size))
    return host, int.from_bytes(await reader.readexactly(2))


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
