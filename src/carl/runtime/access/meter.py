"""While an agent's operation runs: charge its time, and stop it when its right to run ends."""

import ctypes
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from carl.runtime.access import allowances, tokens
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Interrupted, Refused, as_carl_error

TICK = 0.5
TIME_TO_SAVE = 120
"""Seconds that an operation which stops safely gets for that, before it is interrupted."""


class _Meter:
    def __init__(self, context: Context, charged: Collection[str], grace: float) -> None:
        self._context, self._principal = context, context.principal
        self._charged, self._grace = charged, grace
        self._paid_until = time.monotonic()
        self._worker = threading.get_ident()
        self.done = threading.Event()
        self.reason: CarlError | None = None

    def charge(self) -> bool:
        before, self._paid_until = self._paid_until, time.monotonic()
        return not self._charged or allowances.charge(self._charged, self._paid_until - before)

    def watch(self) -> None:
        while self.reason is None:
            if self.done.wait(TICK):
                return
            self.reason = self._reason_to_stop()
        self._context.stop_requested = True
        if not self.done.wait(self._grace):
            # The only way to stop code that never looks at the flag, in whichever thread it is.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._worker), ctypes.py_object(KeyboardInterrupt)
            )

    def _reason_to_stop(self) -> CarlError | None:
        try:
            if not self.charge():
                return allowances.spent("It was stopped: the session's allowance has run out.")
            if how := tokens.ended(self._principal):
                return Refused(f"carl.identity.{how}", f"It was stopped: its identity is {how}.")
        except (CarlError, OSError) as error:
            # Time that can't be counted isn't allowed.
            return as_carl_error(error)
        return None


@contextmanager
def metered(context: Context, charged: Collection[str], *, stops_safely: bool) -> Iterator[None]:
    meter = _Meter(context, charged, TIME_TO_SAVE if stops_safely else 4 * TICK)
    watcher = threading.Thread(target=meter.watch, daemon=True)
    watcher.start()
    try:
        try:
            yield
        finally:
            meter.done.set()
            watcher.join()
    except (Interrupted, KeyboardInterrupt) as cause:
        if meter.reason is None:
            raise
        stopped = as_carl_error(cause)
        meter.reason.hint = " ".join(filter(None, (meter.reason.hint, stopped.hint))) or None
        meter.reason.context = stopped.context
        raise meter.reason from cause
    finally:
        if meter.reason:
            context.stop_requested = False
        meter.charge()
