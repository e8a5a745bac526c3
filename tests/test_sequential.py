"""The canary's test holds its error rate under peeking, and finds a real drop.

`python -m tests.test_sequential` prints the figures of docs/deploying.md.
"""

import random
from statistics import median

import pytest

from carl_core.sequential import ALPHA, Trial


def caught_at(seed, share, old, new, outcomes):
    """Each arm is a function of a generator and of how far the trial is."""
    chance, trial = random.Random(seed), Trial()
    for at in range(outcomes):
        is_new = chance.random() < share
        trial.add((new if is_new else old)(chance, at / outcomes), is_new=is_new)
        if trial.is_worse:
            return at + 1
    return None


def rate(p):
    return lambda chance, far: float(chance.random() < p)


def drifting(chance, far):
    return float(chance.random() < 0.9 - 0.6 * far)


def caught(trials, *scene):
    return [at for seed in range(trials) if (at := caught_at(seed, *scene))]


ALIKE = {
    "pass rate 0.5, share 0.5": (0.5, rate(0.5), rate(0.5)),
    "pass rate 0.8, share 0.2": (0.2, rate(0.8), rate(0.8)),
    "pass rate 0.8, share 0.05": (0.05, rate(0.8), rate(0.8)),
    "both drift from 0.9 to 0.3": (0.2, drifting, drifting),
    "the same mean, with another spread": (0.2, lambda chance, far: 0.7, rate(0.7)),
}


@pytest.mark.slow
@pytest.mark.parametrize("scene", ALIKE)
def test_no_difference_is_seldom_withdrawn(scene):
    assert len(caught(1000, *ALIKE[scene], 1000)) / 1000 <= ALPHA


def test_a_drop_is_caught_and_a_gain_is_not():
    found = caught(40, 0.2, rate(0.8), rate(0.5), 2000)
    assert len(found) == 40 and median(found) < 250
    assert caught(20, 0.2, rate(0.5), rate(0.8), 300) == []


def test_one_arm_alone_shows_nothing():
    trial = Trial()
    for _ in range(500):
        trial.add(0, is_new=True)
    assert (trial.evidence, trial.is_worse, trial.new.n, trial.old.mean) == (1, False, 500, None)


@pytest.mark.parametrize("score", [-0.1, 1.5, float("nan")])
def test_an_outcome_out_of_range_is_refused(score):
    with pytest.raises(ValueError, match="from 0 to 1"):
        Trial().add(score, is_new=True)


if __name__ == "__main__":
    for name, scene in ALIKE.items():
        print(name, f"{len(caught(2000, *scene, 3000)) / 2000:.1%}")
    for worse in (0.2, 0.5, 0.6, 0.7):
        found = sorted(caught(500, 0.2, rate(0.8), rate(worse), 20_000))
        print(f"0.8 to {worse}:", len(found), median(found), found[449])
