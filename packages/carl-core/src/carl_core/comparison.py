"""Two sets of scores on the same rows, turned into a gain, a 95% interval and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal

from carl_core import student
from carl_core.errors import InputError

CONFIDENCE = 0.95
MARGIN = 0.02
MIN_ROWS = 10
"""With fewer rows, the verdict is always `inconclusive`."""

Verdict = Literal["better", "worse", "inconclusive"]

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_Z_POWER = NormalDist().inv_cdf(0.8)


@dataclass(frozen=True)
class Comparison:
    """`gain`, `low` and `high` are signed so that positive is good, whatever the scorer."""

    n: int
    baseline: float
    candidate: float
    gain: float
    low: float
    high: float
    verdict: Verdict
    rows_needed: int | None
    """If inconclusive: about how many rows would show a gain of this size four times in five."""

    def no_worse(self, margin: float) -> bool:
        return self.n >= MIN_ROWS and self.low > -margin


def compare(
    baseline: Sequence[float],
    candidate: Sequence[float],
    *,
    higher_is_better: bool = True,
    min_gain: float = 0.0,
) -> Comparison:
    """Compare scores row by row."""
    _check_paired(baseline, candidate)
    sign = 1 if higher_is_better else -1
    gains = [sign * (after - before) for before, after in zip(baseline, candidate, strict=True)]
    n, gain = len(gains), fmean(gains)
    if (scores := {*baseline, *candidate}) <= {0, 1}:
        low, high = _pass_fail_interval(gains)
    elif len(scores) == 2:
        # Pass or fail on another scale, such as 0 or 100.
        step = max(scores) - min(scores)
        low, high = (step * end for end in _pass_fail_interval([round(g / step) for g in gains]))
    else:
        # Where most rows didn't move, those that did say little about how far one can.
        reach = max(0, max(scores)) - min(0, min(scores)) if gains.count(0) > n / 2 else 0
        low, high = _continuous_interval(gains, reach)

    verdict: Verdict = "inconclusive"
    if n >= MIN_ROWS and low > min_gain:
        verdict = "better"
    elif n >= MIN_ROWS and high < 0:
        verdict = "worse"
    needed = rows_needed(n, gain - min_gain, high - low) if verdict == "inconclusive" else None
    return Comparison(n, fmean(baseline), fmean(candidate), gain, low, high, verdict, needed)


def estimate_mean(scores: Sequence[float]) -> tuple[float, float, float]:
    """One model's mean score, and its 95% interval: Agresti and Coull's, for pass/fail scores."""
    if not set(scores) <= {0, 1}:
        return fmean(scores), *_continuous_interval(scores)
    n = len(scores) + _Z**2
    centre = (sum(scores) + _Z**2 / 2) / n
    reach = _Z * math.sqrt(centre * (1 - centre) / n)
    return fmean(scores), max(0.0, centre - reach), min(1.0, centre + reach)


def default_margin(baseline: float, *, higher_is_better: bool) -> float:
    """How much worse still counts as no worse: 2 points, or 2% of a loss."""
    return MARGIN if higher_is_better else MARGIN * abs(baseline)


def luck(right: int, n: int, rate: float) -> float:
    """The chance of `right` or more out of `n` for a guesser whose `rate` is between 0 and 1."""
    return sum(
        math.exp(
            math.lgamma(n + 1)
            - math.lgamma(k + 1)
            - math.lgamma(n - k + 1)
            + k * math.log(rate)
            + (n - k) * math.log1p(-rate)
        )
        for k in range(right, n + 1)
    )


def _check_paired(baseline: Sequence[float], candidate: Sequence[float]) -> None:
    if len(baseline) != len(candidate) or not baseline:
        raise InputError(
            "carl.eval.unpaired",
            f"Can't pair {len(baseline)} baseline scores with {len(candidate)} candidate scores.",
            "Score both models on the same rows, and on at least one.",
        )
    if not all(map(math.isfinite, [*baseline, *candidate])):
        raise InputError(
            "carl.eval.not_finite", "A score is NaN or infinite.", "Give every row a finite score."
        )


def _pass_fail_interval(gains: Sequence[float]) -> tuple[float, float]:
    """Bonett and Price's adjusted Wald interval: add one fixed row and one broken row."""
    n = len(gains) + 2
    fixed, broken = (gains.count(1) + 1) / n, (gains.count(-1) + 1) / n
    centre = fixed - broken
    reach = _Z * math.sqrt((fixed + broken - centre**2) / n)
    return max(-1.0, centre - reach), min(1.0, centre + reach)


def _continuous_interval(gains: Sequence[float], least_extreme: float = 0) -> tuple[float, float]:
    """Student's interval, widened for the tail that a small sample has probably missed.

    Two imagined rows join the variance, one on each side, as far out as the most extreme real one.
    The side of the longer tail also gets the first Cornish-Fisher term for skew.
    """
    n, mean = len(gains), fmean(gains)
    if n < 2:
        return -math.inf, math.inf
    extreme = max(least_extreme, max(gains) - mean, mean - min(gains))
    spread = (math.fsum((gain - mean) ** 2 for gain in gains) + 2 * extreme**2) / (n - 1)
    t = student.point(1 - CONFIDENCE, n - 1)
    reach = t * math.sqrt(spread / n)
    squares, cubes = (math.fsum((gain - mean) ** power for gain in gains) for power in (2, 3))
    lean = cubes / squares * (2 * t**2 + 1) / (6 * n) if squares else 0
    return mean - reach + min(0, lean), mean + reach + max(0, lean)


def rows_needed(n: int, excess: float, width: float) -> int | None:
    if excess <= 0 or not math.isfinite(width):
        return MIN_ROWS if n < MIN_ROWS else None
    error = width / 2 / _Z
    return max(MIN_ROWS, n + 1, math.ceil(n * (error * (_Z + _Z_POWER) / excess) ** 2))
