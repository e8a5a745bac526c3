"""The SDK's client for one server. It lives in a thread, so that it lasts from call to call."""

import asyncio
import logging
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types import CallToolResult
from pydantic import ValidationError

from carl.agent.servers.pinning import Listed
from carl.agent.servers.transports import Remarks
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError
from carl_core.redaction import excerpt

T = TypeVar("T")
TICK = 0.05
TIME_TO_START = 120
"""In seconds. `npx` and `uvx` may first have to download the server."""
TIME_AFTER_GARBAGE, MOST_GARBAGE = 10, 100
"""Seconds and lines. A stray line is borne, as long as an answer follows it."""
TIME_TO_CLOSE = 6
MOST_TOOLS, MOST_PAGES = 500, 100

# With no handler, Python would print the SDK's tracebacks, and the server's text within them.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Connection:
    def __init__(self, name: str, transport: Any, remarks: Remarks) -> None:
        self.name, self._remarks = name, remarks
        self.busy = threading.Lock()
        self._ready: Future[Client] = Future()
        self._ended: Future[None] = Future()
        self._garbage: str | None = None
        self._garbage_lines = 0
        self._progress: SimpleQueue[Event] = SimpleQueue()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        threading.Thread(target=self._run, args=(transport,), daemon=True, name="carl-mcp").start()

    @property
    def is_open(self) -> bool:
        return not (self._closing.is_set() or self._ended.done())

    def tools(self, context: Context, timeout: float) -> list[Listed]:
        timeout = min(timeout, TIME_TO_START)
        client = self._awaited(context, self._ready, timeout)
        return self._result(context, self._pages(client), timeout)

    def call(
        self, context: Context, tool: str, arguments: dict[str, Any], timeout: float
    ) -> CallToolResult:
        calling = self._ready.result().call_tool(tool, arguments, progress_callback=self._report)
        return self._result(context, calling, timeout)

    def close(self) -> None:
        # It may have ended by itself.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        wait([self._ended], TIME_TO_CLOSE)

    def _run(self, transport: Any) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._live(transport))
        except BaseException as error:  # noqa: BLE001 - it is raised again in the caller's thread
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _live(self, transport: Any) -> None:
        async def give_up() -> None:
            await self._closing.wait()
            # One that has started gets a moment to say goodbye.
            await anyio.sleep(1 if self._ready.done() else 0)
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(give_up)
            # A cached list would hide a tool that has changed.
            async with Client(transport, cache=None, message_handler=self._hear) as client:
                self._ready.set_result(client)
                await self._closing.wait()
            group.cancel_scope.cancel()

    async def _hear(self, message: object) -> None:
        self._garbage_lines += isinstance(message, Exception)
        if isinstance(message, Exception) and self._garbage is None:
            said = message.errors()[0]["input"] if isinstance(message, ValidationError) else message
            self._garbage = excerpt(str(said), 200)

    async def _report(self, progress: float, total: float | None, message: str | None) -> None:
        far = f"{progress:g} of {total:g}" if total else f"{progress:g}"
        said = excerpt(" ".join((message or "")[:2000].split()), 200)
        line = f"{self.name}: {said} ({far})" if said else f"{self.name}: {far}"
        self._progress.put(Event("activity", line, {"progress": progress, "total": total}))

    async def _pages(self, client: Client) -> list[Listed]:
        found: list[Listed] = []
        cursor = None
        for _ in range(MOST_PAGES):
            page = await client.list_tools(cursor=cursor)
            found += [
                {"name": it.name, "description": it.description or "", "schema": it.input_schema}
                for it in page.tools
            ]
            if len(found) > MOST_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return found
        raise ValueError(f"it lists over {MOST_TOOLS} tools, or over {MOST_PAGES} pages of them")

    def _result(self, context: Context, work: Coroutine[Any, Any, T], timeout: float) -> T:
        future: Future[T] = Future()
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            # Its loop has closed, and `_awaited` says why.
            work.close()
        return self._awaited(context, future, timeout)

    def _awaited(self, context: Context, future: Future[T], timeout: float) -> T:
        """Unless the server itself answers, if only with an error, it is stopped."""
        try:
            self._wait(context, future, timeout)
            if future.cancelled() or not future.done():
                self._ended.result(TIME_TO_CLOSE)
                raise ConnectionError("it closed the connection")
            value = future.result()
        except BaseException as error:
            if self._is_an_answer(error):
                said = f"{self.name} answered with an error: {excerpt(str(error), 2000)}"
                raise CarlError("carl.mcp.tool_failed", said) from error
            with suppress(RuntimeError):
                future.cancel()
            self.close()
            if isinstance(error, CarlError) or not isinstance(error, Exception):
                raise
            raise self._explained(error, timeout) from error
        if garbage := self._garbage:
            self._garbage, self._garbage_lines = None, 0
            context.warn_of(CarlError("carl.mcp.garbage", self._wrote(garbage)))
        return value

    def _wait(self, context: Context, future: Future[Any], timeout: float) -> None:
        heard, garbled = time.monotonic(), None
        while True:
            done = wait([future, self._ended], TICK, FIRST_COMPLETED).done
            now = time.monotonic()
            for _ in range(self._progress.qsize()):
                heard = now
                context.emit(self._progress.get())
            if done:
                return
            context.poll()
            garbled = garbled or (now if self._garbage is not None else None)
            if now - heard > timeout or (
                garbled and now - max(garbled, heard) > TIME_AFTER_GARBAGE
            ):
                raise TimeoutError
            if self._garbage_lines > MOST_GARBAGE:
                raise ConnectionError

    def _is_an_answer(self, error: BaseException) -> bool:
        refused = self._remarks.status not in (None, 400)
        broken = refused or isinstance(error, ConnectionClosedError) or self._garbage is not None
        return isinstance(error, MCPError) and self.is_open and not broken

    def _wrote(self, garbage: str) -> str:
        return f"{self.name} wrote something that is not MCP: {garbage!r}."

    def _explained(self, error: BaseException, timeout: float) -> CarlError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        hint = "Check its command or URL, and that it runs by itself. The next call tries anew."
        if self._garbage is not None:
            code, message = "garbage", self._wrote(self._garbage)
            hint = "Check that it is an MCP server, and that it logs to stderr, not stdout."
        elif isinstance(error, TimeoutError):
            code, message = "timeout", f"{self.name} said nothing for {timeout:g} s."
            hint = "The next call tries anew. The person can raise the setting tool_timeout."
        elif (status := self._remarks.status) in (401, 403):
            code, message = "unauthorized", f"{self.name} answered {status}."
            hint = "Store its token with `carl secret set NAME`, and add it with --bearer NAME."
        else:
            why = f"HTTP status {status}" if status else excerpt(str(error), 400)
            code, message = "failed", f"{self.name} failed: {why.rstrip('.') or repr(error)}."
        if said := self._remarks.stderr():
            message += f" Its stderr ends:\n{said}"
        return CarlError(f"carl.mcp.{code}", message, hint)
