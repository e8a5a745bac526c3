"""A line's work, in a thread of its own."""

import ctypes
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.cli.repl.screen import Screen
from carl.cli.repl.warming import IMPORTING
from carl.cli.wizards import paying
from carl.runtime import gate, index
from carl.runtime.operation import Context
from carl_core.errors import Interrupted, as_carl_error
from carl_core.redaction import mask

if TYPE_CHECKING:
    from carl.cli.repl.display import Display


def as_person(cwd: Path) -> Context:
    # While a tool runs, the environment holds the agent's identity, which isn't ours.
    return Context(cwd, tokens=())


class Job:
    def __init__(self, line: str, screen: Screen, cwd: Path, *, debug: bool) -> None:
        self.line, self.screen, self._debug = line, screen, debug
        self.context = as_person(cwd)
        self.context.ask_secret = lambda prompt: screen.borrow(lambda: paying.hidden(prompt))
        self.context.confirm = lambda payment: screen.borrow(lambda: paying.confirm(payment))
        self.display: Display | None = None
        self.began = time.monotonic()
        self.done = threading.Event()
        self._stops_safely = True
        self._lock = threading.Lock()
        self._within: int | None = None
        """The thread, while it is inside an operation."""

    def start(self, work: Callable[["Job"], object]) -> None:
        threading.Thread(target=self._carry_out, args=(work,), daemon=True).start()

    def run(self, name: str, arguments: dict[str, Any]) -> Any:
        self.context.poll()
        self._stops_safely = index.load(name).stops_safely
        try:
            self._within = threading.get_ident()
            return gate.run(name, arguments, self.context)
        finally:
            with self._lock:
                self._within = None
            if self.display:
                self.display.finish()

    def interrupt(self) -> None:
        """It asks first if the operation listens, and then insists."""
        insist = self.context.stop_requested or not self._stops_safely
        self.context.stop_requested = True
        with self._lock:
            if insist and self._within:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._within), ctypes.py_object(KeyboardInterrupt)
                )

    def report(self, cause: BaseException) -> None:
        if self._debug:
            self.screen.say(mask("".join(traceback.format_exception(cause))), "dim")
        error = as_carl_error(cause)
        if isinstance(error, Interrupted) and not error.hint:
            self.screen.say(error.message, "yellow")
        else:
            self.screen.fault(error)

    def _carry_out(self, work: Callable[["Job"], object]) -> None:
        try:
            with IMPORTING:
                from carl.cli.repl.display import Display

            self.display = Display(self.screen, self.context)
            self.context.emit = self.display.take
            work(self)
        except BaseException as cause:  # noqa: BLE001 - it is shown, and the REPL goes on
            self.report(cause)
        finally:
            self.done.set()
            self.screen.wake()
