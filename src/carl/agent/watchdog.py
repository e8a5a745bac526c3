"""A tool runs in a thread of its own, so that one which hangs can't hang the turn."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from carl.agent import conditions
from carl.runtime.operation import Answer, Context, Event
from carl_core.errors import CarlError, Interrupted

TICK = 0.05
TIME_TO_SAVE = 120
TIME_TO_UNWIND = 2


def watched(
    work: Callable[[Context], Any],
    caller: Context,
    turn: Context,
    silence: float | None = None,
    *,
    stops_safely: bool,
) -> Any:
    """`work` is stopped when the turn is, or when it has reported nothing for `silence` seconds."""
    watch = _Watch(caller)
    outcome: Future[Any] = Future()
    # A new thread has none, and a skill that it loads may be the one that is being scored.
    held_to = conditions.current()

    def run() -> None:
        try:
            with conditions.imposed(held_to):
                outcome.set_result(work(watch.context))
        except BaseException as error:  # noqa: BLE001 - it is raised again in the turn's thread
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True, name="carl-tool")
    thread.start()
    try:
        while not wait([outcome], TICK).done:
            turn.poll()
            if silence and watch.silent_for() > silence:
                raise CarlError(
                    "carl.tool.timeout",
                    f"The tool reported nothing for {silence:g} s, and was stopped.",
                    "Ask for less at once. The person can raise the setting tool_timeout.",
                )
    except BaseException:
        watch.context.stop_requested = True
        try:
            if not wait([outcome], TIME_TO_SAVE if stops_safely else 4 * TICK).done:
                _interrupt(thread)
                wait([outcome], TIME_TO_UNWIND)
        finally:
            watch.abandoned = True
        # What was done is told, even if the turn is over.
        if not outcome.done() or outcome.exception():
            raise
    if isinstance(outcome.exception(), KeyboardInterrupt):
        raise Interrupted from outcome.exception()
    return outcome.result()


def _interrupt(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
    )


class _Watch:
    def __init__(self, caller: Context) -> None:
        self._caller = caller
        self._heard: float | None = time.monotonic()
        """None while a person is being asked, which may take any time."""
        self.abandoned = False
        self.context = replace(caller, emit=self._emit, ask=self._ask, stop_requested=False)

    def silent_for(self) -> float:
        heard = self._heard
        return 0 if heard is None else time.monotonic() - heard

    def _emit(self, event: Event) -> None:
        self._heard = time.monotonic()
        if not self.abandoned:
            self._caller.emit(event)

    def _ask(self, request: dict[str, Any]) -> Answer | None:
        if self.abandoned or not self._caller.ask:
            return None
        self._heard = None
        try:
            return self._caller.ask(request)
        finally:
            self._heard = time.monotonic()
