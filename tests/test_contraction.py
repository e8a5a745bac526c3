"""The contraction probe, by seeded simulation. `pytest -m slow -s` prints the rates in the docs."""

import math
import random
from itertools import accumulate, pairwise
from statistics import fmean, linear_regression

import pytest

from carl_core import student
from carl_core.contraction import probe


def scattered(draw):
    return lambda rng, n: [(draw(rng), draw(rng)) for _ in range(n)]


def along_a_line(rng, n):
    return [(x, 0.9 * x) for x in (rng.gauss() for _ in range(n))]


def spiky(rng, n):
    sizes = (30 if rng.random() < 0.1 else 1 for _ in range(n))
    return [(rng.gauss(0, size), rng.gauss(0, size)) for size in sizes]


def walk(rng, n):
    return list(zip(*(accumulate(rng.gauss() for _ in range(n)) for _ in "xy"), strict=True))


NOISE = {
    "normal": scattered(lambda rng: rng.gauss()),
    "uniform": scattered(lambda rng: rng.random()),
    "along a line": along_a_line,
    "three values": scattered(lambda rng: rng.randrange(3)),
    "cauchy": scattered(lambda rng: math.tan(math.pi * rng.random())),
    "spiky": spiky,
    "random walk": walk,
}


def settling(rng, n, q):
    """Each move is in any direction, and its length is off by about 30%."""
    path = [(0.0, 0.0)]
    for step in range(n - 1):
        length, angle = q**step * rng.lognormvariate(0, 0.3), rng.uniform(0, math.tau)
        x, y = path[-1]
        path.append((x + length * math.cos(angle), y + length * math.sin(angle)))
    return path


def holds_by_plain_least_squares(path):
    moves = [(at, math.log(math.dist(a, b))) for at, (a, b) in enumerate(pairwise(path)) if a != b]
    if len(moves) < 5:
        return False
    steps, logs = zip(*moves, strict=True)
    slope, start = linear_regression(steps, logs)
    middle, freedom = fmean(steps), len(moves) - 2
    residual = sum((y - start - slope * x) ** 2 for x, y in moves) / freedom
    error = math.sqrt(residual / sum((x - middle) ** 2 for x in steps))
    return slope + student.point(0.05, freedom) * error < 0


def rates(kind, n, trials):
    rng = random.Random(f"{kind} {n}")
    paths = [NOISE[kind](rng, n) for _ in range(trials)]
    return fmean(probe(p).holds for p in paths), fmean(map(holds_by_plain_least_squares, paths))


@pytest.mark.parametrize(("kind", "n"), [("normal", 50), ("random walk", 8), ("cauchy", 20)])
def test_noise_seldom_passes(kind, n):
    ours, plain = rates(kind, n, 1500)
    assert ours <= 0.05
    assert plain > 0.05 or kind != "cauchy"


@pytest.mark.slow
@pytest.mark.parametrize("kind", NOISE)
def test_no_kind_of_noise_passes_more_than_one_time_in_twenty(kind):
    found = {n: rates(kind, n, 10_000) for n in (6, 10, 20, 50)}
    print(kind, {n: f"{ours:.1%} (plain {plain:.1%})" for n, (ours, plain) in found.items()})
    assert max(ours for ours, _ in found.values()) <= 0.05


@pytest.mark.parametrize(("q", "n"), [(0.97, 50), (0.9, 20), (0.7, 10)])
def test_a_contraction_is_found_with_its_rate(q, n):
    rng = random.Random(n)
    found = [probe(settling(rng, n, q)) for _ in range(400)]
    print(q, n, f"found {fmean(each.holds for each in found):.1%}")
    assert fmean(each.holds for each in found) > 0.95
    assert fmean(each.q_hat for each in found) == pytest.approx(q, abs=0.005)
    assert fmean(each.low < q < each.high for each in found) >= 0.95


def test_only_the_last_fifty_points_count():
    found = probe([(at, at) for at in range(500)] + [(0.8**at, 0.5) for at in range(50)])
    assert (found.holds, found.points, found.q_hat) == (True, 50, pytest.approx(0.8))


def test_steady_or_growing_moves_are_no_contraction():
    for size in (0.01, 0.03, 0.07, 0.1):
        steady = probe([(0.3 + size * at, 0.2) for at in range(50)])
        assert (steady.holds, steady.q_hat) == (False, pytest.approx(1))
    growing = probe([(1.1**at, 0) for at in range(20)])
    assert (growing.holds, growing.q_hat) == (False, pytest.approx(1.1))
    assert "growing" in growing.reason


def test_gaps_and_zero_distances_keep_the_other_steps_in_their_places():
    path = [(0.5**at, 0.0) for at in range(14)]
    path[4], path[8] = None, (math.nan, 0.0)
    found = probe(path + path[-1:] * 3)
    assert (found.holds, found.q_hat) == (True, pytest.approx(0.5))
    assert (found.points, found.zero_distances) == (15, 3)
    assert "3 of 12 distances are zero" in found.reason


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ([], "Too few points"),
        ([(0.5**at, 0) for at in range(5)], "there are 4"),
        ([(1.0, 1.0)] * 30, "never move"),
        ([(0.0, 0.0)] + [(1.0, 1.0)] * 30, "29 of 30 distances are zero"),
    ],
)
def test_with_too_little_to_fit_it_says_so(path, said):
    found = probe(path)
    assert (found.holds, found.q_hat) == (False, None)
    assert said in found.reason
