"""The coherence of a chain of steps, and a gate on it. Coherence is not correctness."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Generic, Literal, TypeVar

from carl_core.errors import Refused
from carl_core.steps import Step

WINDOW = 16
LEAST_CONSTANT = 4
"""Fewer equal values than this are no pattern."""
TOO_LOW = "carl.coherence.too_low"
NO_DATA = "carl.coherence.no_data"
CONSTANT = "carl.coherence.constant"

Probe = Callable[[Sequence[Step]], Sequence[float]]
"""Values from 0 to 1, oldest first, that stand in for R where no step carries one."""
Request = TypeVar("Request")


def successes(steps: Sequence[Step]) -> list[float]:
    """Without the coherence gate's own refusals, or each would make the next more likely."""
    own = (TOO_LOW, NO_DATA, CONSTANT)
    return [float(s.outcome == "ok") for s in steps if (s.error or {}).get("code") not in own]


@dataclass(frozen=True)
class Reading:
    r: float | None
    """None if there is no data."""
    source: Literal["steps", "probe", "none"]
    samples: int
    constant: bool


def read(steps: Sequence[Step], window: int = WINDOW, probe: Probe = successes) -> Reading:
    """Mean R over the last `window` steps that carry one; failing that, over the probe's values."""
    carried = _measured(step.coherence.kuramoto_r for step in steps if step.coherence)
    values = (carried or _measured(probe(steps)))[-window:]
    if not values:
        return Reading(None, "none", 0, constant=False)
    constant = len(values) >= LEAST_CONSTANT and max(values) - min(values) < 1e-9
    return Reading(fmean(values), "steps" if carried else "probe", len(values), constant)


def channel(steps: Sequence[Step], window: int = WINDOW) -> dict[str, float | None]:
    """As steps report it. What none reports comes from their own phi, outcomes and durations."""
    measured = [step.coherence for step in steps if step.coherence]
    carried = [each.channel for each in measured if each.channel]

    def mean(*sources: Iterable[float | None]) -> float | None:
        known = ([value for value in source if value is not None] for source in sources)
        return next((fmean(values[-window:]) for values in known if values), None)

    return {
        "phi": mean((each.phi for each in carried), (each.phi for each in measured)),
        "cloud": mean(each.cloud for each in carried),
        "success_rate": mean((each.success_rate for each in carried), successes(steps)),
        "latency": mean((each.latency for each in carried), (step.duration for step in steps)),
    }


def _measured(values: Iterable[float | None]) -> list[float]:
    # NaN compares false, so it can't slip past the gate. Rounding can put R just above 1.
    return [min(value, 1.0) for value in values if value is not None and 0 <= value < 1 + 1e-6]


@dataclass(frozen=True)
class CoherenceGate(Generic[Request]):
    """One of an operation's `checks`. It returns its reading, or raises `Refused`."""

    recent: Callable[[Request], Sequence[Step]]
    """The steps that a request is judged by, oldest first."""
    minimum: float = 0.5
    window: int = WINDOW
    probe: Probe = successes
    needs_data: bool = False
    needs_variation: bool = False

    def __call__(self, request: Request) -> Reading:
        found = read(self.recent(request), self.window, self.probe)
        hint = "`carl presence` shows the steps that this rests on."
        if found.r is None and self.needs_data:
            raise Refused(NO_DATA, "There are no steps to measure coherence on.", hint)
        if found.r is not None and found.r < self.minimum:
            message = f"R is {found.r:.2f} over {found.samples} steps, under {self.minimum:g}."
            raise Refused(TOO_LOW, message, hint)
        if found.constant and self.needs_variation:
            message = f"R was {found.r:.2f} at each of {found.samples} steps, so it shows nothing."
            raise Refused(CONSTANT, message, hint)
        return found
