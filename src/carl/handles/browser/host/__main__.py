"""Serves one page until it is closed, expires or lies idle, or its owner's identity ends."""

import asyncio
import hmac
import json
import os
import resource
import shutil
import signal
import socket
import sys
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

from carl.handles.browser import link
from carl.handles.browser.host import actions, launching
from carl.handles.browser.host.tab import Tab
from carl.handles.browser.pages import VAULT
from carl.handles.secrets.using import is_live
from carl.handles.table import ANYONE
from carl.runtime.access import tokens
from carl.runtime.principal import IDENTITY_VARIABLE, person
from carl_core.errors import as_carl_error

IDLE_SECONDS = 15 * 60
LONGEST_REQUEST = 1 << 22


class Host:
    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        # Not its ancestors', which may be another agent's that a front door had lent.
        given = os.environ.get(IDENTITY_VARIABLE, "").split()
        self._principal = tokens.narrowest(given) if given else person()
        self._tab = Tab(self._principal, job["project"])
        self._ending, self._turn = asyncio.Event(), asyncio.Lock()
        self._stack = AsyncExitStack()
        self._used = time.monotonic()
        self._started = False

    async def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._ending.set)
        listener = socket.socket(fileno=self._job["listener"])
        listener.set_inheritable(False)
        await asyncio.start_unix_server(self._answer, sock=listener, limit=LONGEST_REQUEST)
        try:
            while not self._ending.is_set() and self._is_wanted():
                self._tab.network.review()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ending.wait(), 1)
        finally:
            # Should this hang, the driver still ends Chromium when our end of its pipe closes.
            await asyncio.wait([asyncio.create_task(self._stack.aclose())], timeout=5)
            shutil.rmtree(self._job["folder"], ignore_errors=True)
        # Not by way of asyncio's clean-up: whoever asked for the end waits for its line to close.
        os._exit(0)

    def _is_wanted(self) -> bool:
        if self._tab.is_lost or time.monotonic() - self._used > IDLE_SECONDS:
            return False
        if self._principal.is_agent and tokens.ended(self._principal):
            return False
        return is_live(VAULT.find(self._job["page"], ANYONE))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A caller may have been interrupted, or only wanted to know that we are here.
        with suppress(ConnectionError):
            request = json.loads(await reader.readline() or "{}")
            if hmac.compare_digest(request.pop("key", ""), self._job["key"]):
                if request["do"] == "close":
                    self._ending.set()
                    await asyncio.Future()
                async with self._turn:
                    # What its caller gave up on while it waited must not happen later.
                    reply = {} if reader.at_eof() else await self._reply(request)
                # A page's text may hold half of a character, which no provider accepts.
                writer.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
                await writer.drain()
        writer.close()

    async def _reply(self, request: dict[str, Any]) -> dict[str, Any]:
        self._used, tab = time.monotonic(), self._tab
        try:
            async with asyncio.timeout(link.ACTION_SECONDS):
                if not self._started:
                    self._started = True
                    await launching.start(tab, self._job, self._stack)
                reply = await actions.perform(tab, request)
                if "drawn" in reply:
                    # The news waits for the picture that is asked for next.
                    return dict(tab.secrets.hidden(reply))
        except Exception as error:  # noqa: BLE001 - it is raised again by whoever asked
            fault = link.stuck() if isinstance(error, TimeoutError) else as_carl_error(error)
            reply = {"error": link.as_fault(fault)}
        picture = {"png": reply.pop("png")} if "png" in reply else {}
        return dict(tab.secrets.hidden(reply | tab.news()), **picture)


if __name__ == "__main__":
    # A dump would hold what was typed.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    given = json.load(sys.stdin)
    try:
        asyncio.run(Host(given).serve())
    finally:
        shutil.rmtree(given["folder"], ignore_errors=True)
