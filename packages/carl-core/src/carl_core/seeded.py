"""The comparison, for several changes at once, each trained with several seeds.

It starts from `compare` on each row's mean over the seeds. The seeds then widen that interval, and
Holm's correction widens it again. docs/sweeps.md gives the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, variance

from carl_core import student
from carl_core.comparison import CONFIDENCE, MIN_ROWS, Comparison, Verdict, compare, rows_needed

Arm = Sequence[Sequence[float]]
"""One config's scores: for each seed, one for each row."""

ALPHA = 1 - CONFIDENCE
WILD = 10
"""An arm whose seeds vary this many times more than the median arm's is kept out of the pool."""


@dataclass(frozen=True)
class Seeded(Comparison):
    confidence: float
    """Of this interval: the level at which Holm's procedure tested the change."""
    p_value: float
    """Corrected, so the verdict is `inconclusive` unless it is under 0.05."""
    row_error: float
    seed_error: float
    """The two parts of the gain's standard error. They add as squares."""


@dataclass(frozen=True)
class _Noise:
    """Variances of one seed's mean score."""

    seeds: int
    total: float
    scattered: float
    """The part that is single rows going one way or the other, which the row interval has too."""
    freedom: float
    pooled: bool = False

    @property
    def shared(self) -> float:
        """Of the arm's mean: what a seed does to all rows alike."""
        return max(0.0, self.total - self.scattered) / self.seeds

    @property
    def estimated(self) -> float:
        return max(self.total, self.scattered) / self.seeds if self.freedom else 0.0


@dataclass(frozen=True)
class _Estimate:
    rows: Comparison
    row_errors: tuple[float, float]
    """Below the gain, and above it."""
    seed_error: float
    freedom: float

    def errors(self) -> list[float]:
        return [math.hypot(each, self.seed_error) for each in self.row_errors]

    def p_value(self, min_gain: float) -> float:
        if self.rows.n < MIN_ROWS:
            return 1.0
        sides = zip((self.rows.gain - min_gain, -self.rows.gain), self.errors(), strict=True)
        t = max(far / error if error else math.inf * (far > 0 or -1) for far, error in sides)
        return student.tail(t, self.freedom)


def compare_seeded(
    anchor: Arm,
    changes: Sequence[Arm],
    *,
    higher_is_better: bool = True,
    min_gain: float = 0.0,
    tried: int = 0,
    others: Sequence[Arm] = (),
) -> list[Seeded]:
    """Each change against the anchor.

    `tried` also counts changes that have no scores. `others` only show how much seeds vary.
    """
    arms = [anchor, *changes, *others]
    means = [[fmean(row) for row in zip(*arm, strict=True)] for arm in arms]
    noises = _pooled([_noise(arm, mean) for arm, mean in zip(arms, means, strict=True)])
    estimates = [
        _estimate(compare(means[0], mean, higher_is_better=higher_is_better), noises[0], noise)
        for mean, noise in zip(means[1 : len(changes) + 1], noises[1:], strict=False)
    ]
    chances = [each.p_value(min_gain) for each in estimates]
    found: dict[int, Seeded] = {}
    family, corrected, rejected = max(tried, len(changes)), 0.0, 0
    for rank, at in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        corrected = min(1.0, max(corrected, chances[at] * (family - rank)))
        found[at] = _judged(estimates[at], ALPHA / (family - rejected), corrected, min_gain)
        rejected += corrected < ALPHA
    return [found[at] for at in range(len(changes))]


def _noise(arm: Arm, row_means: Sequence[float]) -> _Noise:
    seeds, n = len(arm), len(row_means)
    if seeds < 2 or n < 2:
        return _Noise(seeds, 0, 0, 0)
    means, grand = [fmean(scores) for scores in arm], fmean(row_means)
    squares = math.fsum(
        (score - usual - mean + grand) ** 2
        for scores, mean in zip(arm, means, strict=True)
        for score, usual in zip(scores, row_means, strict=True)
    )
    return _Noise(seeds, variance(means), squares / ((seeds - 1) * (n - 1) * n), seeds - 1)


def _pooled(noises: list[_Noise]) -> list[_Noise]:
    """Three seeds say little about their own noise, so the arms share what they know."""
    # An arm whose seeds all agree, as collapsed ones do, says nothing about the others.
    lively = [each for each in noises if max(each.total, each.scattered) > 1e-18]
    if len(lively) < 2:
        return noises
    usual = median(max(each.total, each.scattered) for each in lively)
    pool = [each for each in lively if each.total <= WILD * usual]
    freedom = sum(each.freedom for each in pool)
    total = sum(each.total * each.freedom for each in pool) / freedom
    return [
        replace(each, total=max(each.total, total), freedom=freedom, pooled=True)
        if each in pool
        else each
        for each in noises
    ]


def _estimate(rows: Comparison, first: _Noise, second: _Noise) -> _Estimate:
    if rows.n < 2:
        return _Estimate(rows, (math.inf, math.inf), 0, 1)
    point = student.point(ALPHA, rows.n - 1)
    below, above = (max(0.0, far) / point for far in (rows.gain - rows.low, rows.high - rows.gain))
    of_rows, of_seeds = (below**2 + above**2) / 2, first.shared + second.shared
    # Satterthwaite's degrees of freedom, from how well each variance is known.
    doubt = of_rows**2 / (rows.n - 1)
    if first.pooled and second.pooled:
        doubt += (first.estimated + second.estimated) ** 2 / first.freedom
    else:
        doubt += sum(each.estimated**2 / each.freedom for each in (first, second) if each.freedom)
    freedom = max(1.0, (of_rows + of_seeds) ** 2 / doubt) if doubt else rows.n - 1
    return _Estimate(rows, (below, above), math.sqrt(of_seeds), freedom)


def _judged(estimate: _Estimate, alpha: float, p_value: float, min_gain: float) -> Seeded:
    rows, point = estimate.rows, student.point(alpha, estimate.freedom)
    below, above = (point * error for error in estimate.errors())
    verdict: Verdict = "inconclusive"
    if p_value < ALPHA:
        verdict = "better" if rows.gain > 0 else "worse"
    row_error = math.hypot(*estimate.row_errors) / math.sqrt(2)
    # More rows shrink only their own part of the error.
    helps = verdict == "inconclusive" and row_error >= estimate.seed_error
    return Seeded(
        *(rows.n, rows.baseline, rows.candidate, rows.gain, rows.gain - below, rows.gain + above),
        verdict=verdict,
        rows_needed=rows_needed(rows.n, rows.gain - min_gain, below + above) if helps else None,
        confidence=1 - alpha,
        p_value=p_value,
        row_error=row_error,
        seed_error=estimate.seed_error,
    )
