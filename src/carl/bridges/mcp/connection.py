"""One client: its identity, its tools, its calls in flight and its trajectories."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carl.agent.catalogue import tool_name
from carl.agent.toolbox import read_only
from carl.agent.watchdog import TIME_TO_SAVE, TIME_TO_UNWIND
from carl.bridges import guests
from carl.bridges.mcp import effects
from carl.bridges.mcp.tools import PRESENCE
from carl.bridges.mcp.traces import Trace
from carl.runtime import gate, index, trace, trust
from carl.runtime.access import tokens
from carl.runtime.operation import Context, Effect, Event
from carl_core.errors import CarlError, Refused, as_carl_error, nearest
from carl_core.files import locked
from carl_core.redaction import excerpt
from carl_core.steps import Chain, SchemaError

MOST_AT_ONCE = 16
# A trajectory ends after this many calls, or at a pause of this many seconds.
LONGEST_STRETCH, PAUSE = 50, 600


@dataclass(frozen=True)
class Terms:
    """What the person chose, for every connection."""

    folder: Path
    can: tuple[str, ...] = ()
    allow_minutes: float | None = None
    elicit: bool = False
    dots: bool = True

    def allow(self, session: str) -> str:
        """Grants the minutes, and gives the allowance's id."""
        given = {"session": session, "purposes": ["train", "exec"], "minutes": self.allow_minutes}
        return str(gate.run("allowance.grant", given, Context(self.folder, tokens=()))["id"])


@dataclass(eq=False)
class Call:
    operation: str
    context: Context
    reply: Future[guests.Reply] = field(default_factory=Future)


class Connection:
    def __init__(self, server: Context, token: str, cwd: Path) -> None:
        self._server, self._token, self.cwd = server, token, cwd
        self.principal = who = tokens.verify(token)
        assert who.project and who.session and who.id
        # Fixed now, or a tool that was listed as read-only could come to write.
        self._trusted = trust.is_trusted(who.project)
        self._chain = Chain(who.session, who.label, trace.keep)
        self._trace = Trace(who.session, who.id, who.label, str(who.project))
        self._lock, self._held = threading.Lock(), ExitStack()
        self._running: set[Call] = set()
        self._in_stretch, self._last_call, self._closed = 0, 0.0, False
        self.calls = 0
        self.by_request: dict[object, Call] = {}
        """Calls that have not been answered, for a cancellation to find."""
        self.asked: set[str] = set()
        """Requests for approval that were put to the host."""
        self._trace.folder.mkdir(parents=True)
        self._held.enter_context(locked(self._trace.folder))
        self._trace.save()

    def context(self, emit: Callable[[Event], None] = lambda event: None) -> Context:
        who = self.principal
        return Context(self.cwd, emit, tokens=(self._token,), principal=who, chain=self._chain)

    def operations(self) -> list[str]:
        return guests.operations(self._token)

    def at_most(self, operation: str) -> frozenset[Effect]:
        return effects.at_most(operation) if self._trusted else effects.READS

    def operation_named(self, tool: str, arguments: Mapping[str, Any]) -> str:
        """One that exists but isn't offered is left for the gate to refuse, and to record."""
        known = {tool_name(name): name for name in index.OPERATIONS} | {PRESENCE: "presence"}
        if tool in known or tool in index.OPERATIONS:
            return known.get(tool, tool)
        close = nearest(tool := excerpt(tool, 128), map(tool_name, self.operations()))
        hint = f"Did you mean {close}?" if close else "List the tools again."
        call = Call(tool, self.context())
        self._enter(call)
        try:
            with self._chain.step(tool, dict(arguments)):
                raise SchemaError("carl.tool.unknown", f"There is no tool '{tool}'.", hint)
        finally:
            self._leave(call)
            call.reply.set_result(guests.Reply(None))

    def start(
        self, operation: str, arguments: Mapping[str, Any], emit: Callable[[Event], None]
    ) -> Call:
        """In a thread of its own, so that no call waits for another."""
        if operation == "train" and not (
            arguments.get("dry_run") or self.principal.can("run.wait")
        ):
            arguments = {**arguments, "detach": True}
        call = Call(operation, self.context(emit))

        def work() -> None:
            try:
                self._enter(call)
                try:
                    ceiling = gate.Ceiling(self._as_annotated)
                    reply = guests.call(operation, arguments, call.context, [ceiling])
                finally:
                    self._leave(call)
            except BaseException as cause:  # noqa: BLE001 - even a reward's exit() gets an answer
                error = as_carl_error(cause)
                reply = guests.Reply({"error": error.to_dict()}, error)
            call.reply.set_result(reply)

        threading.Thread(target=work, daemon=True, name="carl-mcp-call").start()
        return call

    def _as_annotated(self, request: gate.Request) -> None:
        if not self._trusted:
            read_only(request)
        effects.hold(request, self.at_most(request.name))

    def _enter(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                raise CarlError("carl.mcp.closed", "This connection has ended.", "Connect again.")
            if len(self._running) >= MOST_AT_ONCE:
                message = f"A connection may have {MOST_AT_ONCE} calls at once."
                raise Refused("carl.mcp.busy", message, "Wait for one, or cancel it.")
            is_over = self._in_stretch >= LONGEST_STRETCH or time.time() - self._last_call > PAUSE
            if is_over and not self._running:
                self._trace.began, self._in_stretch = time.time(), 0
                self._trace.save()
            self._running.add(call)
            self._in_stretch, self.calls = self._in_stretch + 1, self.calls + 1

    def _leave(self, call: Call) -> None:
        with self._lock:
            self._running.discard(call)
            self._last_call = time.time()
            # After every call, so that a kill loses none.
            self._trace.keep_calls(self._server)

    def stop_its_run(self, call: Call) -> None:
        """Of a `train` that was cancelled. One whose client only went away goes on."""
        value = call.reply.result().value
        if isinstance(value, dict) and value.get("status") == "running":
            stopping = self.start("run.stop", {"run": value["run_id"]}, lambda event: None)
            if error := stopping.reply.result().error:
                self._server.warn_of(error)

    def close(self) -> None:
        with self._lock:
            self._closed, running = True, [*self._running]
        for call in running:
            # A run that is being stopped is waited for.
            call.context.stop_requested = call.operation != "run.stop"
        wait([call.reply for call in running], TIME_TO_SAVE + 2 * TIME_TO_UNWIND)
        try:
            with self._lock, self._held:
                self._trace.finish(self._server)
        except (CarlError, OSError) as cause:
            # The next server tries again.
            self._server.warn_of(as_carl_error(cause))
