"""An operation's events, as progress that only rises."""

import asyncio
from collections import deque
from contextlib import suppress

from carl.runtime.operation import Event
from carl_core.redaction import excerpt

_UNSPOKEN = ("token", "text", "usage", "session", "tool_call", "tool_result", "traceback")
MOST_WAITING, MOST_WARNINGS = 256, 10
A_LITTLE = 0.001


class Progress:
    """It counts training steps. Any other event adds a little, and a later run counts on."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._value, self._before, self._step = 0.0, 0.0, 0
        self._total: float | None = None
        self.waiting: deque[tuple[float, float | None, str]] = deque(maxlen=MOST_WAITING)
        self.warnings: dict[str, None] = {}
        self.stirred = asyncio.Event()

    def hear(self, event: Event) -> None:
        """From any thread."""
        if event.kind in _UNSPOKEN:
            return
        message = excerpt(event.message, 500).encode(errors="replace").decode()
        if event.kind == "warning" and len(self.warnings) < MOST_WARNINGS:
            self.warnings[f"Warning: {message}"] = None
        self._value = round(self._value + A_LITTLE, 3)
        if event.kind == "step" and {"step", "total"} <= event.data.keys():
            if event.data["step"] <= self._step:
                self._before += self._step
            self._step, self._total = event.data["step"], self._before + event.data["total"]
            self._value = max(self._value, self._before + self._step)
        self.waiting.append((self._value, self._total and max(self._total, self._value), message))
        self.stir()

    def stir(self, *_: object) -> None:
        # The loop is closed once the client has gone, and then nobody is left to tell.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.stirred.set)
