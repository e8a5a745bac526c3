"""Whether a head knows anything. Each answer is a comparison, with a group for a row."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import fmean, linear_regression
from typing import Any

from carl.evals import paired
from carl.train.resonants.groups import Group
from carl.train.rewards import is_tied
from carl_core.coherence import STATIC_WEIGHTS
from carl_core.eml import Head, Point

Predictor = Callable[[Point], float]

ROUNDING = 1e-7
"""A constant head differs from the mean by its rounding alone, which must not be a verdict."""
NEGLIGIBLE_SHARE = 0.01
"""Of the rival's error: a head is better only if it is shown to remove more."""


def assess(head: Head, scored: Sequence[Group], known: Sequence[Group]) -> dict[str, Any]:
    """The two rivals, the mean and the static composite, are fitted to the groups in `known`."""

    def errors(predict: Predictor) -> list[float]:
        return [
            fmean(((predict(each.point) - each.reward) / head.span) ** 2 for each in group)
            for group in scored
        ]

    def against(rival: list[float], own: list[float], *, higher: bool) -> dict[str, Any]:
        pairs = [(a, a if abs(a - b) < ROUNDING else b) for a, b in zip(rival, own, strict=True)]
        least = 0 if higher else NEGLIGIBLE_SHARE * fmean(rival)
        return paired.describe(pairs, higher_is_better=higher, min_gain=least)

    mean = fmean(each.reward for group in known for each in group)
    untied = [group for group in scored if not is_tied([each.reward for each in group])]
    missed, ranked = errors(head.predict), [_order(group, head.share) for group in untied]
    return {
        "groups": len(scored),
        "completions": sum(map(len, scored)),
        "against_mean": against(errors(lambda point: mean), missed, higher=False),
        "against_static": against(errors(_line(known, mean)), missed, higher=False),
        "ranking_against_chance": against([0.5] * len(untied), ranked, higher=True),
        "ranking_against_static": against(
            [_order(group, _composite) for group in untied], ranked, higher=True
        ),
    }


def _composite(point: Point) -> float:
    return sum(weight * part for weight, part in zip(STATIC_WEIGHTS, point, strict=True))


def _line(known: Sequence[Group], mean: float) -> Predictor:
    """The composite is not on the rewards' scale, and would be too easy to beat as it stands."""
    composites = [_composite(each.point) for group in known for each in group]
    rewards = [each.reward for group in known for each in group]
    if is_tied(composites):
        return lambda point: mean
    slope, intercept = linear_regression(composites, rewards)
    low, high = min(rewards), max(rewards)
    return lambda point: min(high, max(low, intercept + slope * _composite(point)))


def _order(group: Group, predict: Predictor) -> float:
    """Of the pairs whose rewards differ, the share that it puts in order. A tie counts as half."""
    right, pairs = 0.0, 0
    below: list[float] = []
    for _, equals in groupby(sorted(group), key=lambda each: each.reward):
        guesses = [predict(each.point) for each in equals]
        for guess in guesses:
            right += (bisect_left(below, guess) + bisect_right(below, guess)) / 2
        pairs += len(guesses) * len(below)
        for guess in guesses:
            insort(below, guess)
    return right / pairs
