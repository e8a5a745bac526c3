import pytest

from carl_core.files import read_lines
from paper import common, trap


def test_the_paper_has_the_tables_that_its_results_give():
    text = (common.FOLDER / "trap.md").read_text()
    assert [table for table in trap.tables() if table not in text] == []


def test_the_detector_warns_again_of_just_the_runs_that_it_warned_of():
    runs = read_lines(trap.RUNS)[0]
    assert {run["warned"] for run in runs} == {True, False}
    assert [trap.detector(run) is not None for run in runs] == [run["warned"] for run in runs]


def test_the_four_signs_together_are_the_detector():
    for run in trap.tiny_runs():
        assert trap.by_signs(trap.SIGNS, run) == trap.detector(run)


@pytest.mark.parametrize(
    ("scores", "commonest", "outcome", "onset"),
    [
        ([0.6, 0.2, 0.2], 1, "collapsed", 5),
        ([0.3, 0.6, 0.95], 0.3, "solved", 10),
        ([0.3, 0.4, 0.5], 0.3, "learning", 10),
        ([0.8, 0.2, 0.3], 0.5, "stalled", 10),
        ([0.5, 0.5, 0.5], 0.5, "stalled", 0),
    ],
)
def test_an_outcome_needs_only_held_out_answers(scores, commonest, outcome, onset):
    run = {"dev": [[5 * at, score] for at, score in enumerate(scores)], "commonest": commonest}
    assert (trap.outcome(run), trap.onset(run)) == (outcome, onset)
