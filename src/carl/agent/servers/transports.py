"""The two ways to a server: a child's stdin and stdout, and streamable HTTP."""

import os
import sys
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from carl.agent.servers import keeper, setup
from carl_core.redaction import mask

KEPT, QUOTED = 16 * 1024, 1500


class Remarks:
    """What a server says outside the protocol. It is shown only within an error."""

    def __init__(self) -> None:
        self.status: int | None = None
        """Of its latest HTTP answer to a request, if that was a refusal."""
        self._stderr = b""
        self._reader: threading.Thread | None = None

    def follow(self, descriptor: int) -> None:
        def read() -> None:
            with os.fdopen(descriptor, "rb", buffering=0) as pipe:
                while piece := pipe.read(KEPT):
                    self._stderr = (self._stderr + piece)[-KEPT:]

        self._reader = threading.Thread(target=read, daemon=True, name="carl-mcp-stderr")
        self._reader.start()

    def stderr(self) -> str:
        """Its end, once the server has been stopped."""
        if self._reader:
            self._reader.join(1)
        # Masked before it is cut, or the end of a secret could be left.
        return mask(self._stderr.decode(errors="replace")).strip()[-QUOTED:]


@asynccontextmanager
async def over_stdio(
    command: list[str], folder: Path, environment: Mapping[str, str], remarks: Remarks
) -> AsyncIterator[Any]:
    words = ["-E", "-P", "-m", keeper.__name__, str(os.getpid()), *command]
    how = StdioServerParameters(command=sys.executable, args=words, env={**environment}, cwd=folder)
    reading, writing = os.pipe()
    remarks.follow(reading)
    with os.fdopen(writing, "w") as log:
        async with stdio_client(how, log) as streams:
            yield streams


@asynccontextmanager
async def over_http(url: str, token: str | None, remarks: Remarks) -> AsyncIterator[Any]:
    async def look_at(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            remarks.status = response.status_code if response.is_error else None
            if response.headers.get("content-encoding", "identity") != "identity":
                raise httpx2.DecodingError("it compressed an answer, which it was asked not to")
            response.stream = _Bounded(response.stream)

    # A compressed answer could swell past any bound.
    headers = {"accept-encoding": "identity"}
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    http = httpx2.AsyncClient(
        headers=headers,
        timeout=httpx2.Timeout(None, connect=10),
        # A proxy would reach its own network, not this one.
        trust_env=not setup.reaching(url).private,
        event_hooks={"response": [look_at]},
    )
    most = keeper.LONGEST_MESSAGE
    async with http, streamable_http_client(url, http_client=http, max_sse_event_size=most) as it:
        yield it


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._stream:
            if (size := size + len(piece)) > keeper.LONGEST_MESSAGE:
                raise httpx2.ReadError("its answer is over 16 MiB")
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()
