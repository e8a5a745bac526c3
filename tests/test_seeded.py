"""The comparison over seeds and several changes, in seeded simulation."""

import numpy as np
import pytest

from carl_core import student
from carl_core.comparison import compare
from carl_core.seeded import compare_seeded

ROWS, SEEDS = 300, 3


@pytest.mark.parametrize(
    ("chance", "freedom", "value"),
    [
        *((0.05, 1, 12.706), (0.05, 2, 4.303), (0.05, 10, 2.228), (0.005, 4, 5.598)),
        *((0.001, 30, 3.646), (0.5, 5, 0.727), (0.05, 100_000, 1.960)),
    ],
)
def test_students_points_are_those_of_the_tables(chance, freedom, value):
    assert student.point(chance, freedom) == pytest.approx(value, abs=1e-3)
    assert student.tail(value, freedom) == pytest.approx(chance, rel=2e-3)


def sweep(random, gains, kind, noise=0.02):
    """The anchor, then an arm for each gain. A seed moves its arm's accuracy by `noise`."""
    hard, arms = random.random(ROWS), []
    for gain, spread in zip([0, *gains], np.broadcast_to(noise, len(gains) + 1), strict=True):
        levels = 0.6 + gain + random.normal(0, spread, (SEEDS, 1))
        fresh, own = random.random((SEEDS, ROWS)), random.random(ROWS)
        if kind == "loss":
            arms.append(levels + 2 * hard + 0.3 * (own**4 + fresh**4))
            continue
        draws = {
            "independent": fresh,
            "same rows hard": hard,
            "mixed": np.where(random.random((SEEDS, ROWS)) < 0.2, fresh, hard),
            "own rows hard": np.where(random.random(ROWS) < 0.3, own, hard),
        }
        arms.append((draws[kind] < levels).astype(float))
    anchor, *changes = (arm.tolist() for arm in arms)
    return compare_seeded(anchor, changes)


KINDS = ["independent", "same rows hard", "mixed", "own rows hard", "loss"]
REPEATS = [100, pytest.param(2000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("repeats", REPEATS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_ten_useless_changes_seldom_give_a_winner_and_a_real_gain_is_found(kind, repeats):
    random = np.random.default_rng(0)
    useless = [sweep(random, [0] * 10, kind) for _ in range(repeats)]
    false = np.mean([any(it.verdict == "better" for it in each) for each in useless])
    found = np.mean(
        [sweep(random, [0.15] + [0] * 9, kind)[0].verdict == "better" for _ in range(repeats)]
    )
    print(f"{kind}: a false winner in {false:.1%}, the true gain found in {found:.1%}")
    assert false <= 0.05 and found >= 0.8


@pytest.mark.parametrize("repeats", REPEATS)
@pytest.mark.parametrize(
    "noise", [[0.02, 0.06] + [0.02] * 9, [0.06] + [0.02] * 10, [0.03, 0.03], [0.02, 0.06]], ids=str
)
def test_unequal_noise_and_small_sweeps_seldom_give_a_winner(noise, repeats):
    random = np.random.default_rng(1)
    found = [sweep(random, [0] * (len(noise) - 1), "mixed", noise) for _ in range(repeats)]
    false = np.mean([any(it.verdict == "better" for it in each) for each in found])
    print(f"{noise}: a false winner in {false:.1%}")
    assert false <= 0.05 + 2 * (0.05 / repeats) ** 0.5


def test_one_wild_row_does_not_hide_anothers_gain():
    random, noise = np.random.default_rng(2), [0.02] * 10 + [0.3]
    found = [sweep(random, [0.15] + [0] * 9, "mixed", noise)[0].verdict for _ in range(40)]
    assert found.count("better") >= 36


def test_one_seed_and_one_change_is_the_plain_comparison():
    random = np.random.default_rng(3)
    for scores in (random.random((2, 50)), random.random((2, 50)).round()):
        before, after = scores.tolist()
        plain = compare(before, after, higher_is_better=False)
        (found,) = compare_seeded([before], [[after]], higher_is_better=False)
        assert (found.gain, found.low, found.high) == pytest.approx(
            (plain.gain, plain.low, plain.high)
        )


def test_seeds_that_disagree_widen_the_interval_that_the_rows_alone_give():
    anchor, lucky = ([[float(at < right) for at in range(ROWS)] for right in each] for each in (
        (150, 151, 149), (240, 150, 151),
    ))  # fmt: skip
    assert compare(np.mean(anchor, 0).tolist(), np.mean(lucky, 0).tolist()).verdict == "better"
    (found,) = compare_seeded(anchor, [lucky])
    assert found.verdict == "inconclusive" and found.seed_error > 5 * found.row_error


def test_holm_steps_down_and_counts_changes_without_scores():
    def arm(right):
        return [[float(at < right) for at in range(ROWS)]] * SEEDS

    alone = [compare_seeded(arm(150), [arm(n)])[0].p_value for n in (200, 159, 150)]
    found = compare_seeded(arm(150), [arm(200), arm(159), arm(150)], tried=4)
    assert [it.p_value for it in found] == pytest.approx([4 * alone[0], 3 * alone[1], 1])
    assert [it.confidence for it in found] == pytest.approx([1 - 0.05 / n for n in (4, 3, 2)])
    assert [it.low > 0 for it in found] == [it.verdict == "better" for it in found]
    assert compare_seeded(arm(150), [arm(159)], tried=50)[0].verdict == "inconclusive"
