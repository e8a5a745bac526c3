"""Prometheus metrics, from the record that all `carl` processes share."""

import re
import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from carl.runtime import index, registry, trace
from carl.runtime.runs import Status
from carl.runtime.watching.presence import recent
from carl_core import presence
from carl_core.errors import CarlError
from carl_core.steps import Step

BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0, 1800.0, 7200.0, float("inf"))
LABELS = ("action", "outcome", "actor_kind")
MOST_OTHER_ACTIONS = 64


class Steps:
    """Each scrape reads only the steps that are new since the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen = 0
        self._others: set[str] = set()
        self._buckets: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(BUCKETS))
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)

    def _catch_up(self) -> None:
        with self._lock:
            while fresh := trace.since(self._seen):
                for self._seen, step in fresh:
                    if not trace.is_action(step):
                        continue
                    kind = "agent" if step.actor.startswith("agent:") else "person"
                    labels = (self._action(step), step.outcome, kind)
                    self._buckets[labels][bisect_left(BUCKETS, step.duration)] += 1
                    self._seconds[labels] += step.duration

    def _action(self, step: Step) -> str:
        """An agent can ask for any name at all, and each label's value is a series for ever."""
        real = step.outcome == "ok" and re.fullmatch(r"[a-z][a-z_.]{0,47}", step.action)
        if real and step.action not in index.OPERATIONS and len(self._others) < MOST_OTHER_ACTIONS:
            self._others.add(step.action)
        known = step.action in index.OPERATIONS or step.action in self._others
        return step.action if known else "other"

    def collect(self) -> Iterator[Metric]:
        self._catch_up()
        counts = CounterMetricFamily("carl_steps", "Steps taken.", labels=LABELS)
        times = HistogramMetricFamily(
            "carl_step_duration_seconds", "How long steps took.", labels=LABELS
        )
        edges = [*map(str, BUCKETS[:-1]), "+Inf"]
        with self._lock:
            for labels, buckets in sorted(self._buckets.items()):
                counts.add_metric(labels, sum(buckets))
                below = list(zip(edges, accumulate(buckets), strict=True))
                times.add_metric(labels, below, self._seconds[labels])
        yield from (counts, times)


class Runs:
    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd

    def collect(self) -> Iterator[Metric]:
        damaged: list[CarlError] = []
        runs = registry.known_runs(self._cwd, everywhere=True)
        found = Counter(record["status"] for record in registry.newest_first(runs, damaged.append))
        family = GaugeMetricFamily("carl_runs", "Runs, by status.", labels=["status"])
        for status in get_args(Status):
            family.add_metric([status], found[status])
        family.add_metric(["unreadable"], len(damaged))
        yield family


class Coherence:
    def collect(self) -> Iterator[Metric]:
        steps = recent(None)
        reading, channel = presence.read(steps), presence.channel(steps)
        r = reading.r if reading.source == "steps" else None
        for name, meaning, value in (
            ("coherence_kuramoto_r", "Mean R of the last steps that carry one.", r),
            ("coherence_phi", "Mean phi of the same.", channel["phi"]),
            (
                "coherence_constant",
                "1 if R hasn't varied.",
                None if r is None else reading.constant,
            ),
            ("recent_success_ratio", "The share of recent steps that were ok.", _ok_share(steps)),
        ):
            # With no data there is no sample. A zero would be read as a measurement.
            yield GaugeMetricFamily(
                f"carl_{name}", meaning, None if value is None else float(value)
            )


def _ok_share(steps: list[Step]) -> float | None:
    last = presence.successes(steps)[-presence.WINDOW :]
    return sum(last) / len(last) if last else None
