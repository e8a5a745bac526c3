"""Whether a path through (phi, cloud) is settling: each move shorter than the last, by a factor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from carl_core import student
from carl_core.comparison import CONFIDENCE

WINDOW = 50
LEAST_MOVES = 5
ROUNDING = 1e-12
"""A distance or a slope as small as this is zero."""
SHARED = 0.5
"""The most that neighbours can be correlated, in a long series whose other pairs are not."""

Point = Sequence[float]


@dataclass(frozen=True)
class Contraction:
    q_hat: float | None
    """What each step multiplies the distance by. None if there is too little to fit."""
    low: float | None
    high: float | None
    holds: bool
    """The whole 95% interval of `q_hat` is under 1."""
    points: int
    zero_distances: int
    """These have no logarithm, and are left out of the fit."""
    reason: str


def probe(path: Sequence[Point | None]) -> Contraction:
    """`path` has a point for each step, in order. One that is None or not finite is a gap."""
    window = [p if p is not None and all(map(math.isfinite, p)) else None for p in path[-WINDOW:]]
    distances = {
        step: math.dist(a, b)
        for step, (a, b) in enumerate(pairwise(window))
        if a is not None and b is not None
    }
    logs = {step: math.log(each) for step, each in distances.items() if ROUNDING < each < math.inf}
    points = sum(point is not None for point in window)
    zeros = sum(each <= ROUNDING for each in distances.values())
    left_out = f" {zeros} of {len(distances)} distances are zero, and are left out." * bool(zeros)
    if len(logs) < LEAST_MOVES:
        reason = (
            f"The {points} points never move, so there is no rate to fit."
            if zeros == len(distances) >= LEAST_MOVES
            else f"Too few points: a fit needs {LEAST_MOVES} moves between neighbours, "
            f"and there are {len(logs)}.{left_out}"
        )
        return Contraction(None, None, None, False, points, zeros, reason)

    slope, reach = _slope(logs)
    if holds := slope + reach < -ROUNDING:
        reason = "The moves are shrinking: the whole interval is under 1."
    elif slope - reach > ROUNDING:
        reason = "The moves are growing: the whole interval is over 1."
    else:
        reason = "The moves are not shown to shrink: the interval includes 1."
    q_hat, low, high = (math.exp(min(700, slope + side * reach)) for side in (0, -1, 1))
    return Contraction(q_hat, low, high, holds, points, zeros, reason + left_out)


def _slope(values: dict[int, float]) -> tuple[float, float]:
    """By least squares against the keys, and half the width of its interval.

    Neighbouring distances share a point, so one stray point lengthens two of them, and the usual
    interval is too narrow. Their correlation can't be estimated from so few, so this takes the
    worst. It enters twice: the slope varies more, and the fit absorbs more of the residuals.
    """
    n, middle, level = len(values), fmean(values), fmean(values.values())
    at = {step: step - middle for step in values}
    spread = math.fsum(x * x for x in at.values())
    slope = math.fsum(at[step] * (y - level) for step, y in values.items()) / spread
    residual = math.fsum((y - level - slope * at[step]) ** 2 for step, y in values.items())

    neighbours = [at[step] * at[step + 1] for step in at if step + 1 in at]
    of_level = 1 + 2 * SHARED * len(neighbours) / n
    of_slope = 1 + 2 * SHARED * max(0, math.fsum(neighbours)) / spread
    variance = residual / (n - of_level - of_slope) * of_slope / spread
    return slope, student.point(1 - CONFIDENCE, n - 2) * math.sqrt(variance)
