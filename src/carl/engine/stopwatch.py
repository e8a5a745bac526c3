"""Where a step's time goes. It is off unless asked for, since it must wait for a GPU."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] | None = None

    @contextmanager
    def running(self) -> Iterator[dict[str, float]]:
        """Gives each part's seconds, which grow as the work is done."""
        self._seconds = defaultdict(float)
        try:
            yield self._seconds
        finally:
            self._seconds = None

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        if (seconds := self._seconds) is None:
            yield
            return
        began = self._now()
        yield
        seconds[name] += self._now() - began

    def each(self, name: str, items: Iterable[Item]) -> Iterator[Item]:
        """Counts the making of each item, and not what the caller then does with it."""
        rest = iter(items)
        while True:
            with self.part(name):
                item = next(rest, None)
            if item is None:
                return
            yield item

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
