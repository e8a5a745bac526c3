"""How sure a model is, token by token. This is not correctness: see docs/coherence.md."""

import cmath
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

SIGMA = 3 / 16
"""The least mean phi that the eval gate accepts."""

JUMP = 0.03
"""A step in phi beyond this is a crystallization (up) or a melting (down)."""

MAX_SCALE = 15

Phase = Literal["gaseous", "liquid", "crystalline"]
Weights = tuple[float, float, float]
"""For multiscale, cloud and discontinuity."""

STATIC_WEIGHTS: Weights = (0.5, 0.3, 0.2)
PHASE_WEIGHTS: dict[Phase, Weights] = {
    "gaseous": (0.2, 0.3, 0.5),
    "liquid": (0.4, 0.3, 0.3),
    "crystalline": (0.6, 0.3, 0.1),
}


@dataclass(frozen=True)
class Trace:
    """The coherence of one completion."""

    phi: float
    multiscale: float
    cloud: float
    discontinuity: float
    kuramoto_r: float
    crystallizations: int
    meltings: int

    def composite(self, weights: Weights = STATIC_WEIGHTS) -> float:
        parts = (self.multiscale, self.cloud, self.discontinuity)
        return sum(weight * part for weight, part in zip(weights, parts, strict=True))


def phi_of(entropy: float, vocabulary: int) -> float:
    """1 for a certain next token and 0 for a uniform one. Entropy is in nats."""
    return min(1.0, max(0.0, 1 - entropy / math.log(vocabulary)))


def trace(phi: Sequence[float], probabilities: Sequence[float]) -> Trace:
    """Summarise a completion from each token's phi and the probability of the chosen token."""
    rises = [before for before, after in pairwise(phi) if after - before > JUMP]
    falls = [before for before, after in pairwise(phi) if after - before < -JUMP]
    jumps = [0.8 if before < 0.5 else 0.3 for before in rises]
    jumps += [0.2 if before > 0.7 else 0.5 for before in falls]
    clouds = [p * value for p, value in zip(probabilities, phi, strict=True)]
    return Trace(
        phi=fmean(phi) if phi else 0.0,
        multiscale=_multiscale(phi),
        cloud=fmean(clouds) if clouds else 0.0,
        discontinuity=fmean(jumps) if jumps else 0.5,
        kuramoto_r=_kuramoto_r(phi),
        crystallizations=len(rises),
        meltings=len(falls),
    )


def _multiscale(phi: Sequence[float]) -> float:
    if not phi:
        return 0.5
    sizes = [2**scale for scale in range(min(len(phi).bit_length() - 1, MAX_SCALE) + 1)]
    steadiness = [
        1 - fmean(_deviation(phi[i : i + size]) for i in range(0, len(phi) - size + 1, size))
        for size in sizes
    ]
    return fmean(steadiness, [math.sqrt(size) for size in sizes])


def _deviation(values: Sequence[float]) -> float:
    # statistics.pstdev works in exact fractions, which is too slow for every sampled token.
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))


def _kuramoto_r(phi: Sequence[float]) -> float:
    if len(phi) < 2:
        return 0.0
    return abs(sum(cmath.exp(1j * math.pi * value) for value in phi)) / len(phi)


def phase_of(kuramoto_r: float, liquid_from: float = 0.3, crystalline_from: float = 0.7) -> Phase:
    if kuramoto_r >= crystalline_from:
        return "crystalline"
    return "liquid" if kuramoto_r >= liquid_from else "gaseous"


def diversity(group: Sequence[Sequence[Hashable]]) -> list[float]:
    """For each completion, 1 minus its mean similarity to the others (Dice, on token pairs)."""
    if len(group) < 2:
        return [0.0] * len(group)
    pairs = [Counter(pairwise([None, *tokens, None])) for tokens in group]
    return [
        1 - fmean(_dice(mine, theirs) for theirs in pairs if theirs is not mine) for mine in pairs
    ]


def _dice(a: Counter[tuple[Hashable, Hashable]], b: Counter[tuple[Hashable, Hashable]]) -> float:
    return 2 * (a & b).total() / (a.total() + b.total())
