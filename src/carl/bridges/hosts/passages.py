"""The gate, held open while a host runs its tool. Each call waits in a thread of its own."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from copy import deepcopy
from pathlib import Path
from typing import Any

from carl.bridges.hosts import effects
from carl.bridges.hosts.identity import Agent
from carl.bridges.hosts.operations import Hosted
from carl.runtime import gate
from carl.runtime.access.tools import HOST_CALL
from carl_core.errors import CarlError, Refused, as_carl_error

TICK = 0.1


def unreported() -> CarlError:
    return CarlError(
        "carl.host.unreported",
        "The call was allowed, and the host never said how it ended. It may not have run.",
        "The host's own permission check may have refused it. Look at the files that it names.",
    )


def failed(tool: str) -> CarlError:
    # Not in the tool's own words, which may quote a secret that CARL has never seen.
    return CarlError("carl.host.tool_failed", f"{tool} failed.", "The host has its output.")


def told(error: CarlError) -> str:
    """For the model."""
    return f"CARL ({error.code}): {error.message} {error.hint or ''}".strip()


class Passage:
    def __init__(self, of: "Passages", tool: str, arguments: Any, cwd: Path) -> None:
        self._had, self._fault = arguments, list[BaseException | None]()
        self._ended = threading.Event()
        self._admitted, self._recorded = _future(), _future()
        self._context = Hosted(
            of.agent.project,
            tokens=(of.agent.token,),
            uses=lambda given: effects.uses_of(of.rules, tool, given, cwd),
            work=self._wait_for_the_host,
        )
        call = {"host": of.host, "tool": tool, "arguments": arguments}
        self.thread = threading.Thread(target=self._go, args=(call,), name="carl-host", daemon=True)

    def _go(self, call: Mapping[str, Any]) -> None:
        error = None
        try:
            gate.run(HOST_CALL, call, self._context)
        except BaseException as cause:  # noqa: BLE001 - whoever waits is told
            error = as_carl_error(cause)
        if not self._admitted.done():
            self._admitted.set_result(error)
        self._recorded.set_result(error)

    def _wait_for_the_host(self) -> Any:
        self._admitted.set_result(None)
        while not self._ended.wait(TICK):
            self._context.poll()
        if fault := self._fault[0]:
            raise fault
        return self._had

    def refusal(self) -> "asyncio.Future[CarlError | None]":
        """None once the tool may run."""
        return asyncio.wrap_future(self._admitted)

    def outcome(self) -> "asyncio.Future[CarlError | None]":
        """Once its step is kept. Before `end`, that means that its right to run has ended."""
        return asyncio.wrap_future(self._recorded)

    def end(self, fault: BaseException | None = None, had: Any = None) -> None:
        """The first word on a call stands."""
        self._fault.append(fault)
        if had is not None and not self._ended.is_set():
            self._had = had
        self._ended.set()


class Passages:
    """Those of one host."""

    def __init__(self, host: str, agent: Agent, rules: Mapping[str, effects.Rule]) -> None:
        self.host, self.agent, self.rules = host, agent, rules
        self._open, self._closed, self._lock = list[Passage](), False, threading.Lock()

    async def admit(self, tool: str, arguments: Any, cwd: Path) -> Passage:
        """Raises the gate's no."""
        passage = Passage(self, tool, deepcopy(arguments), cwd)
        with self._lock:
            if self._closed:
                raise Refused(
                    "carl.identity.revoked",
                    f"CARL has been removed from this host, so {self.agent.name} may do no more.",
                    "Start the host again.",
                )
            passage.thread.start()
            self._open = [*(it for it in self._open if it.thread.is_alive()), passage]
        try:
            refusal = await passage.refusal()
        except BaseException:
            passage.end(KeyboardInterrupt())
            raise
        if refusal:
            raise refusal
        return passage

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for passage in self._open:
            passage.end(unreported())
        for passage in self._open:
            passage.thread.join()


def _future() -> "Future[CarlError | None]":
    future = Future[CarlError | None]()
    # So that a waiter that is cancelled doesn't cancel it.
    future.set_running_or_notify_cancel()
    return future
