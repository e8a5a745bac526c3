"""Student's t distribution, for any number of degrees of freedom, whole or not."""

import math
from functools import lru_cache
from statistics import NormalDist


def tail(t: float, freedom: float) -> float:
    """The chance of a value at least this far from zero, on either side."""
    if t <= 0:
        return 1.0
    if math.isinf(t):
        return 0.0
    a, x, rest = freedom / 2, freedom / (freedom + t * t), t * t / (freedom + t * t)
    # The other series is the quicker, but subtracting it from 1 would lose a small tail.
    if x < 0.5 or t > 5:
        return _incomplete_beta(a, 0.5, x, rest)
    return 1 - _incomplete_beta(0.5, a, rest, x)


@lru_cache(maxsize=64)
def point(chance: float, freedom: float) -> float:
    """The value whose `tail` is `chance`. From the normal one, Newton's steps only ever rise."""
    scale = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)
    scale -= math.log(freedom * math.pi) / 2
    t, step = -NormalDist().inv_cdf(chance / 2), math.inf
    while step > 1e-7 * t:
        density = math.exp(scale - (freedom + 1) / 2 * math.log1p(t * t / freedom))
        step = (tail(t, freedom) - chance) / (2 * density)
        t += step
    return t


def _incomplete_beta(a: float, b: float, x: float, rest: float) -> float:
    """Regularised, by its hypergeometric series. `rest` is 1 - x, without the rounding."""
    if x == 0:
        return 0.0
    total, term, k = 1.0, 1.0, 0
    while term > 1e-15 * total:
        term *= x * (a + b + k) / (a + 1 + k)
        total, k = total + term, k + 1
    beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return total * math.exp(a * math.log(x) + b * math.log(rest) - beta) / a
