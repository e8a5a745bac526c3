import ast
import json
import math
import random
import sys
from pathlib import Path
from statistics import fmean

import pytest

import carl_core
from carl_core import coherence, files
from carl_core.comparison import compare, estimate_mean, luck
from carl_core.errors import InputError
from carl_core.hashing import hash_value


def test_the_core_imports_only_the_standard_library():
    imported = set()
    for file in Path(carl_core.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"carl_core"}


@pytest.mark.parametrize(
    ("phi", "p", "expected"),
    [
        (
            [0.2, 0.6, 0.61, 0.9, 0.8, 0.4, 0.3, 0.95],
            0.5,
            (0.784163, 0.2975, 0.466667, 0.574665, 0.694524),
        ),
        ([0, 1] * 32, 0.5, (0.520081, 0.25, 0.504762, 0.435993, 0)),
        ([0] * 64, 1 / 49152, (1, 0, 0.5, 0.6, 1)),
        ([1] * 64, 1, (1, 1, 0.5, 0.9, 1)),
        ([0.8], 0.5, (1, 0.4, 0.5, 0.72, 0)),
        ([], 0, (0.5, 0, 0.5, 0.35, 0)),
    ],
)
def test_coherence_reference_values(phi, p, expected):
    t = coherence.trace(phi, [p] * len(phi))
    found = (t.multiscale, t.cloud, t.discontinuity, t.composite(), t.kuramoto_r)
    assert found == pytest.approx(expected, abs=1e-6)


def test_phi_phases_and_diversity():
    assert coherence.phi_of(math.log(10), 100) == pytest.approx(0.5)
    phases = [coherence.phase_of(r) for r in (0.29, 0.3, 0.69, 0.7)]
    assert phases == ["gaseous", "liquid", "liquid", "crystalline"]
    assert coherence.diversity([[1, 2], [1, 2], [3]]) == [0.5, 0.5, 1]
    assert coherence.diversity([[1]] * 4) == [0] * 4


def test_verdicts():
    fixed = compare([0] * 30 + [1] * 20, [1] * 50)
    assert (fixed.n, fixed.baseline, fixed.candidate, fixed.gain) == (50, 0.4, 1, 0.6)
    assert fixed.verdict == "better"
    assert compare([0] * 30 + [1] * 20, [1] * 50, min_gain=0.5).verdict == "inconclusive"
    assert compare([1] * 50, [0] * 30 + [1] * 20).verdict == "worse"
    same = compare([0, 1] * 100, [0, 1] * 100)
    assert same.verdict == "inconclusive"
    assert same.low < 0 < same.high
    assert same.no_worse(0.02)
    assert not compare([5] * 10, [5] * 10).no_worse(0.1)
    assert not compare([0, 1] * 10, [0, 1] * 10).no_worse(0.02)


def test_a_lower_loss_is_a_positive_gain():
    found = compare([2.0, 2.2] * 10, [1.0, 1.1] * 10, higher_is_better=False)
    assert (found.verdict, found.gain) == ("better", pytest.approx(1.05))


def test_too_few_rows_are_inconclusive_and_say_how_many_are_needed():
    assert compare([0] * 5, [1] * 5).rows_needed == 10
    assert compare([0.5], [0.7]).verdict == "inconclusive"
    close = compare([0] * 6 + [1] * 3 + [0] * 31, [1] * 6 + [0] * 3 + [0] * 31)
    assert 300 < close.rows_needed < 450


@pytest.mark.parametrize(("a", "b"), [([], []), ([1], [1, 0]), ([1], [math.nan])])
def test_scores_that_cannot_be_compared_are_refused(a, b):
    with pytest.raises(InputError):
        compare(a, b)


def test_luck_is_the_binomial_tail():
    assert [luck(2, 3, 0.5), luck(0, 5000, 0.1)] == pytest.approx([0.5, 1])


def pass_fail(fixed, broken):
    outcomes, weights = [(0, 1), (1, 0), (1, 1)], [fixed, broken, 1 - fixed - broken]
    return lambda rng: rng.choices(outcomes, weights)[0], fixed - broken


@pytest.mark.parametrize("n", [10, 30, 300])
@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        pass_fail(0.1, 0.1),
        pass_fail(0.25, 0.1),
        pass_fail(0.02, 0),
        pass_fail(0.8, 0.02),
        (lambda rng: (0.5, rng.gauss(0.7, 1)), 0.2),
        (lambda rng: (0.5, 0.5 + rng.expovariate(1)), 1.0),
        (lambda rng: (rng.betavariate(0.5, 2), rng.betavariate(2, 0.5)), 0.6),
        (lambda rng: (100, 100 * (rng.random() > 0.1)), -10),
        # Partial credit, on which most rows don't move.
        (lambda rng: (x := rng.random(), 1 if rng.random() < 0.1 else x), 0.05),
        (lambda rng: (x := rng.randint(1, 5), min(5, x + (rng.random() < 0.2))), 0.16),
    ],
)
def test_intervals_cover_the_truth(draw, truth, n):
    rng = random.Random(n)
    population = [draw(rng) for _ in range(20_000)]
    actual = fmean(after - before for before, after in population)
    assert actual == pytest.approx(truth, abs=0.02, rel=0.05)
    trials = [compare(*zip(*rng.choices(population, k=n), strict=True)) for _ in range(2000)]
    # 95%, less two standard errors of the simulation.
    assert fmean(trial.low <= actual <= trial.high for trial in trials) >= 0.94


@pytest.mark.parametrize("n", [10, 30, 300])
@pytest.mark.parametrize("rate", [0.03, 0.3, 0.5])
def test_one_models_interval_covers_its_true_accuracy(rate, n):
    intervals = [estimate_mean([1] * right + [0] * (n - right)) for right in range(n + 1)]
    covered = [right for right, (_, low, high) in enumerate(intervals) if low <= rate <= high]
    assert 0.92 < luck(min(covered), n, rate) - luck(max(covered) + 1, n, rate) < 0.9999


def test_a_true_gain_of_15_points_is_found_with_300_rows():
    rng, (draw, _) = random.Random(0), pass_fail(0.325, 0.175)
    trials = [compare(*zip(*(draw(rng) for _ in range(300)), strict=True)) for _ in range(300)]
    assert sum(trial.verdict == "better" for trial in trials) / 300 >= 0.9


def test_hashes_ignore_key_order_and_never_change():
    expected = "43258cff783fe7036d8a43033f830adfc60ec037382473548ac742b888292777"
    assert hash_value({"a": 1, "b": 2}) == hash_value({"b": 2, "a": 1}) == expected


def test_a_failed_write_leaves_the_old_file_and_nothing_else(scratch):
    files.write_json(scratch / "a.json", {"loss": math.nan})
    with (
        pytest.raises(OSError, match="disk full"),
        files.atomic_path(scratch / "a.json") as partial,
    ):
        partial.write_text("{")
        raise OSError("disk full")
    assert json.loads((scratch / "a.json").read_text()) == {"loss": None}
    assert [file.name for file in scratch.iterdir()] == ["a.json"]


def test_a_line_that_is_still_being_written_is_left_for_later(scratch):
    (scratch / "log").write_text('{"a": 1}\n{"a"')
    assert files.read_lines(scratch / "log") == ([{"a": 1}], 9)
