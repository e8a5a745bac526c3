"""The shape of a training curve: its outline, its jumps, and how far its level has moved."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

WINDOW = 5
LEAST_LOSS = 0.5
"""A run that starts near zero loss would otherwise make any batch look like a jump."""


def span_means(values: Sequence[float], most: int) -> list[float]:
    """Means over equal spans, since single steps are noisy."""
    count, size = min(most, len(values)), len(values)
    return [fmean(values[at * size // count : (at + 1) * size // count]) for at in range(count)]


def loss_scale(losses: Sequence[float]) -> float:
    return max(losses[0], LEAST_LOSS)


def largest_jump(losses: Sequence[float]) -> tuple[float, int | None]:
    """Above the few steps before it, as a share of the first loss; and its position."""
    jumps = (
        ((losses[at] - median(losses[max(0, at - WINDOW) : at])) / loss_scale(losses), at)
        for at in range(1, len(losses))
    )
    return max((each for each in jumps if each[0] > 0), default=(0.0, None))


def noise(values: Sequence[float]) -> float:
    """A point's deviation about the trend. It comes from neighbours, so a trend adds little."""
    gaps = sorted(abs(after - before) for before, after in pairwise(values))
    # The widest gaps are the events being looked for. A median would be 0 for rewards of 0 or 1.
    usual = gaps[: math.ceil(0.8 * len(gaps))]
    # For normal noise, the mean of that share of the gaps is 0.79 deviations.
    return fmean(usual) / 0.79 if usual else 0.0
