import struct

import pytest

from carl.train.coherence_reward import CoherenceReward, RampState
from carl.train.health import TRAP, Health
from carl.train.rewards import advantages
from carl.train.schema import Coherence
from carl_core.coherence import Trace
from carl_core.errors import CarlError

TRACE = Trace(
    0.9, multiscale=1, cloud=0.5, discontinuity=0, kuramoto_r=0.9, crystallizations=0, meltings=0
)


def test_advantage_is_reward_minus_the_group_mean():
    assert advantages([1, 0, 0, 0]) == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1, 0, None]) == [0.5, -0.5, 0]
    assert advantages([1, 0, 0, 0], scale=True) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)


@pytest.mark.parametrize(
    "tied",
    [
        [1, 1, None, 1],
        [None, None],
        struct.unpack("f", struct.pack("f", 0.7)) * 7,
        [0.1 + 0.2, 0.3],
    ],
)
def test_a_tie_gives_exactly_zero_even_when_scaled(tied):
    assert advantages(tied, scale=True) == [0] * len(tied)


def ramps(steps, **settings):
    reward = CoherenceReward(Coherence(**{"ramp_steps": 2, **settings}), RampState())
    found = []
    for mean_reward, crystallizations in steps:
        found.append(reward.ramp)
        reward.observe(mean_reward, crystallizations, 0.9)
    return found


def test_the_ramp_starts_on_reward():
    assert ramps([(0.5, 0)] * 8) == [0, 0, 0, 0, 0, 0.5, 1, 1]
    assert ramps([(n / 10, 0) for n in range(8)]) == [0, 0, 0, 0, 0, 0, 0.5, 1]
    assert not any(ramps([(0, 9)] * 20))
    assert not any(ramps([(1 - n / 20, 9) for n in range(20)]))
    assert not any(ramps([(0.5, 9)] * 20, kind="none"))


def test_the_ramp_starts_on_crystallization():
    starts = {"starts": "on_crystallization"}
    assert ramps([(0, 1)] * 5, **starts) == [0, 0, 0, 0.5, 1]
    assert not any(ramps([(1, 2), *[(1, 0)] * 9] * 3, **starts))


@pytest.mark.parametrize(
    ("kind", "previous_r", "composite"),
    [
        ("static", 0.1, 0.65),
        ("phase_adaptive", 0.1, 0.35),
        ("phase_adaptive", 0.5, 0.55),
        ("phase_adaptive", 0.9, 0.75),
    ],
)
def test_weights_follow_the_previous_steps_phase(kind, previous_r, composite):
    reward = CoherenceReward(
        Coherence(kind=kind, weight=1, diversity=0), RampState(ramped_steps=99)
    )
    reward.observe(0, 0, previous_r)
    assert reward.bonuses([TRACE], [0], [0], best=1) == [pytest.approx(composite)]


def test_diversity_never_punishes_agreeing_on_the_right_answer():
    reward = CoherenceReward(Coherence(weight=0, diversity=1), RampState(ramped_steps=99))

    def gains(rewards):
        return advantages(reward.bonuses([TRACE] * 3, [0.2, 0.2, 0.9], rewards, best=1))

    assert gains([1, 1, 1]) == [0, 0, 0]
    assert gains([1, 1, 0])[0] > 0
    assert gains([0, 0, 0])[2] > 0


STUCK = {"phi": 0.95, "tied": 1, "diversity": 0.0, "reward": 0.25, "missing": 0}


def codes(step, best=1.0, seen=(0, 1)):
    health = Health()
    health.note_rewards(list(seen))
    return [(health.observe(step, best) or [None])[0] for _ in range(10)]


def test_the_trap_needs_all_four_signs():
    assert codes(STUCK) == [None] * 4 + [TRAP] * 6
    for change in ({"phi": 0.5}, {"tied": 0.5}, {"diversity": 0.6}, {"reward": 0.95}):
        assert TRAP not in codes(STUCK | change)


def test_without_a_known_best_the_highest_reward_seen_stands_in():
    assert TRAP in codes(STUCK | {"reward": 2}, best=None, seen=(0, 10))
    assert TRAP not in codes(STUCK, best=None, seen=(0, 0.25))
    assert TRAP not in codes(STUCK | {"reward": -1}, best=None, seen=(-20, -1))


def test_long_ties_are_reported():
    assert codes(STUCK | {"phi": 0.3})[-1] == "carl.train.tied_groups"


def test_missing_rewards_stop_a_run_only_when_they_dominate():
    health = Health()
    for _ in range(2):
        health.check_missing(0.6)
        health.observe(STUCK | {"missing": 0.6}, 1)
    health.check_missing(0.1)
    with pytest.raises(CarlError, match="60%"):
        health.check_missing(0.6)
