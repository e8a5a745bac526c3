"""One scrape of every collector. One that fails is logged and counted, and the rest go on."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Protocol

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from carl_core.redaction import mask

GROUP = "carl.collectors"
"""Each entry point is called with no arguments, and returns a prometheus_client collector."""
FAILURES = "carl_collector_failures"


class Collector(Protocol):
    def collect(self) -> Iterable[Metric]: ...


class Scrape:
    def __init__(self, own: Mapping[str, Collector]) -> None:
        self.collectors = dict(own)
        self._lock = threading.Lock()
        self._failures = dict.fromkeys(own, 0)
        self._last_fault: dict[str, str] = {}
        for point in entry_points(group=GROUP):
            try:
                if point.name in self.collectors:
                    raise ValueError("another collector has this name")
                self._failures[point.name] = 0
                self.collectors[point.name] = point.load()()
            except Exception as error:  # noqa: BLE001 - someone else's code
                self._failed(point.name, error)

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        with self._lock:
            for name, collector in self.collectors.items():
                try:
                    fresh = _Families(collector.collect())
                    fresh.check(taken={FAILURES, *families})
                    families |= {family.name: family for family in fresh}
                except Exception as error:  # noqa: BLE001 - someone else's code
                    self._failed(name, error)
            failures = CounterMetricFamily(FAILURES, "Failures of each.", labels=["collector"])
            for name, count in self._failures.items():
                failures.add_metric([name], count)
        return [*families.values(), failures]

    def restricted_registry(self, names: Iterable[str]) -> "_Families":
        """prometheus_client calls this for `?name[]=…`."""
        wanted = set(names)
        return _Families(f for f in self.collect() if wanted & {each.name for each in f.samples})

    def _failed(self, name: str, error: Exception) -> None:
        self._failures[name] += 1
        # The same fault at every scrape would fill a log.
        if self._last_fault.get(name) != (fault := mask(repr(error))):
            self._last_fault[name] = fault
            logging.getLogger("carl").warning("The collector %r failed: %s", name, fault)


class _Families(list[Metric]):
    def collect(self) -> Iterator[Metric]:
        return iter(self)

    def check(self, taken: set[str]) -> None:
        """A repeated name, or a value that can't be written, would spoil the whole page."""
        for family in self:
            if family.name in taken:
                raise ValueError(f"the metric {family.name} is there already")
            taken.add(family.name)
        generate_latest(self)
