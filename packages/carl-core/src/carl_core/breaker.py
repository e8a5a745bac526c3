"""A circuit breaker: a service that can't be reached is left alone for a while."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from carl_core.retry import Transient

T = TypeVar("T")


class Unreachable(Transient):
    """A fault of the network: no answer came. Only this counts against a service."""


class Breaker:
    """It opens after `faults` in a row. After `pause` seconds, one call may try again."""

    def __init__(
        self,
        name: str,
        faults: int = 5,
        pause: float = 30,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name, self._limit, self._pause, self._clock = name, faults, pause, clock
        self._lock = threading.Lock()
        self._faults, self._until = 0, 0.0

    def call(self, work: Callable[[], T]) -> T:
        self._admit()
        try:
            result = work()
        except Unreachable:
            self._note(reached=False)
            raise
        except Exception:
            # A refusal is an answer. Counted, one bad request could shut everyone out.
            self._note(reached=True)
            raise
        self._note(reached=True)
        return result

    def _admit(self) -> None:
        with self._lock:
            if self._faults < self._limit:
                return
            if (left := self._until - self._clock()) <= 0:
                # Others keep waiting while this call tries.
                self._until = self._clock() + self._pause
                return
        error = Transient(
            "carl.network.circuit_open",
            f"{self._name} couldn't be reached {self._limit} times in a row.",
            f"It will be tried again in {math.ceil(left)} s.",
        )
        error.after = math.ceil(left)
        raise error

    def _note(self, *, reached: bool) -> None:
        with self._lock:
            self._faults = 0 if reached else self._faults + 1
            self._until = self._clock() + self._pause
