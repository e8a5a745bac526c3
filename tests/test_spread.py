"""What spreading needs that takes no cluster: overlapping trials, withheld rows, and refusals."""

import json
import random
from pathlib import Path

import pytest

from carl.research.spreading import LOST
from carl.research.tuning.record import Heading, Overlapping, Record, Trial
from carl.research.tuning.search import POPULATION, Search
from carl.research.tuning.space import Choice, Space
from carl.research.tuning.trying import Trying
from carl.research.withholding import without_test_rows
from carl.runtime.operation import Context
from carl.train.config import load_config
from carl.train.planning import make_plan
from carl_core.errors import CarlError
from tests import tiny
from tests.sweeping import Sweeping
from tests.test_tune_search import cube, distance


def overlapped(search, count, at_once, best, luck, record=None):
    """Trials end in a random order."""
    out = []
    while out or search.begun <= count:
        while len(out) < at_once and search.begun <= count:
            out.append(trial := search.propose())
            search.hold(trial)
            if record:
                record.add(trial)
        trial = out.pop(luck.randrange(len(out)))
        trial = trial.model_copy(update={"status": "completed"})
        trial.score = distance(trial.values, best)
        search.finish(trial)
        if record:
            record.add(trial)
    return search


def test_it_still_learns_when_trials_end_in_any_order():
    for seed in range(3):
        search = Search(cube(2), seed, higher_is_better=False)
        overlapped(search, 48, 4, [0.85, 0.15], random.Random(seed))
        assert [each.number for each in search.trials] == [*range(49)]
        assert distance(search.sampler.state()["mean"], [0.85, 0.15]) < 0.02


def test_values_that_are_still_training_are_not_proposed_again():
    search = Search(Space({"x": Choice((1, 2, 3))}, {"x": 2}), 0, higher_is_better=True)
    while trial := search.propose():
        search.hold(trial)
    assert sorted(each["x"] for each in search.pending) == [1, 2, 3]


def test_a_tie_goes_to_the_start_even_if_it_ends_last():
    search = Search(cube(1), 0, higher_is_better=True)
    for trial in reversed([search.propose() for _ in range(3)]):
        search.finish(trial.model_copy(update={"status": "completed", "score": 1}))
    assert search.best.number == 0


@pytest.mark.parametrize(("code", "generation"), [(LOST, 0), ("carl.train.diverged", 1)])
def test_a_lost_trial_teaches_the_sampler_nothing(code, generation):
    search, failure = Search(cube(2), 0, higher_is_better=True), {"code": code, "message": ""}
    for _ in range(1 + POPULATION):
        search.finish(search.propose().model_copy(update={"status": "failed", "failure": failure}))
    assert search.sampler.state()["generation"] == generation


def test_an_overlapping_record_is_replayed_as_it_happened(tmp_path):
    space = cube(2)
    heading = Heading(config={}, space=space.described(), seed=0)
    (record := Record(tmp_path, heading, space)).add(Overlapping())
    first, again = (Search(space, 0, higher_is_better=False) for _ in range(2))
    overlapped(first, 14, 4, [0.9, 0.1], random.Random(0), record)
    Trying(None, again, Record(tmp_path, heading, space), None, 14, 0)._replay()
    assert (again.trials, again.propose()) == (first.trials, first.propose())

    lines = (file := tmp_path / "trials.jsonl").read_text().splitlines(keepends=True)
    assert [json.loads(line)["format"] for line in lines[:2]] == [1, 2]
    skipping = Trial(number=16, source="cma", values=space.start).model_dump_json() + "\n"
    for damaged in ([lines[0], *lines[2:]], [*lines, lines[-1]], [*lines, skipping]):
        file.write_text("".join(damaged))
        with pytest.raises(CarlError, match="damaged"):
            Record(tmp_path, heading, space)


def as_an_array(rows):
    text = json.dumps([row | {"price": "P"} for row in rows]).replace('"P"', "1.50")
    Path("all.json").write_text(text)
    return {"data": {"train": "all.json", "train_fraction": 0.5}}


def with_other_files(rows):
    others = tiny.sorting_rows(260)[200:]
    tiny.write_rows(Path("more.jsonl"), [{"q": it["prompt"], "a": it["answer"]} for it in others])
    named = {"data": "more.jsonl", "columns": {"prompt": "q", "answer": "a"}}
    stages = [{"method": "sft"}, {"method": "grpo", **named}]
    return {"data": {"mix": {**named, "share": 0.2}}, "training": {"stages": stages}}


def with_bad_rows(rows):
    bad = [row | {"answer": "one", "label": False} for row in rows]
    tiny.write_rows(Path("kto.jsonl"), [row | {"label": True} for row in rows] + bad)
    return {"data": {"train": "kto.jsonl"}, "training": {"method": "kto", "backend": "trl"}}


@pytest.mark.parametrize(
    "blocks", [as_an_array, with_other_files, pytest.param(with_bad_rows, marks=pytest.mark.slow)]
)
def test_what_only_steers_gets_files_without_the_test_rows(project, scratch, blocks):
    given = blocks(tiny.sorting_rows(120))
    project(**given | {"training": given.get("training", {}) | {"eval_every": 1000}})
    whole = make_plan(load_config(scratch / "carl.yaml", [], scratch), Context())
    apart = without_test_rows(whole, scratch / "out", Context())

    sent = [Path(each) for each in apart.config.sources() if each != whole.config.model.base]
    text = "".join(file.read_text() for file in sent)
    assert {file.parent for file in sent} == {scratch / "out"} and [*apart.exams] == ["dev"]
    assert not any(f'"{row.prompt[-1]["content"]}"' in text for row in whole.sets["test"].rows)
    assert ("1.50" in text) == (blocks is as_an_array)
    for ours, theirs in zip(apart.stages, whole.stages, strict=True):
        assert [row.id for row in apart.rows(ours)] == [row.id for row in whole.rows(theirs)]
    assert apart.total_steps == whole.total_steps


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--compute", "hf:a10g-small"], "carl.research.paid"),
        (["--compute", "sky:A100:1"], "carl.research.paid"),
        (["--compute", "slurm"], "carl.usage.invalid"),
        (["--at-once", "2"], "carl.usage.invalid"),
        (["--compute", "ray://127.0.0.1:8265", "--at-once", "0"], "carl.usage.invalid"),
    ],
)
def test_a_place_that_cannot_serve_is_refused_before_anything_is_made(carl, project, flags, code):
    assert Sweeping(carl).refused("execute", *flags)["code"] == code
    done = carl("research", "tune", "--json", *flags)
    assert (done.code, done.error["code"]) == (2, code)
    assert not Path(".carl/tunes").exists() and not Path("research").exists()


@pytest.mark.slow
def test_a_search_begins_no_trial_past_its_time(carl, project):
    project(training={"steps": 1, "learning_rate": 0}, eval={"scorer": "log_loss"})
    words = ("research", "tune", "--search", "training.weight_decay=0:1", "--json")
    done = carl(*words, "--max-minutes", "1e-9").json
    assert (len(done["trials"]), done["out_of_time"], done["compute"]) == (2, True, None)
    assert carl(*words, "--max-minutes", "0").code == 2
