"""Claims about sweeps and searches, by agents that really run them."""

import json
import shutil
import subprocess
import sys

import pytest

from carl.research import freezing
from carl.runtime import gate, recording, trace
from carl.runtime.sentinels import checking, studies
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.schema import Claim, Requirements
from carl_core.hashing import hash_value
from tests import tiny

ROWS = tiny.sorting_rows(260)
BRIEF = {"steps": 2, "learning_rate": 1e-2}
LEARNS = {"steps": 60, "learning_rate": 1e-2}
GIVEN = {"eval": "test.jsonl"}
slow = pytest.mark.slow


def call(bot, name, call_id=None, **arguments):
    """The id of its step."""
    gate.run(name, arguments, bot.context(call_id=call_id))
    return trace.steps(1, action=name)[0].id


def sweep(bot, verb, sweep_id="s", **arguments):
    if verb == "create":
        arguments.setdefault("seeds", 1)
    return call(bot, f"research.sweep.{verb}", sweep_id=sweep_id, **arguments)


def case_of(bot, scratch, *evidence, required=None, **claim):
    claim = Claim.model_validate({"done": True, "evidence": evidence, **claim})
    wanted = Requirements.model_validate(required or {})
    return Case(claim, wanted, scratch, bot.session, None)


def found(bot, scratch, *evidence, **more):
    trips = checking.check(case_of(bot, scratch, *evidence, **more))["trips"]
    return " | ".join(f"{trip['expected']}: {trip['found']}" for trip in trips)


@pytest.mark.slow
def test_a_sweep_is_evidence_and_its_runs_meet_a_verdict(project, agent, scratch):
    project(training=LEARNS, eval={"gate": "metric"})
    bot = agent(approve=True)
    wanted = {"calls": ["research.sweep.execute", "research.sweep.decide"], "verdict": "better"}
    gate.call("claim.require", session=bot.session, requirements=json.dumps(wanted))
    steps = [sweep(bot, "create", description="Long. " * 2000)]
    steps += [sweep(bot, "add", delta="brief", settings=["training.steps=1"])]
    steps += [sweep(bot, "execute"), sweep(bot, "decide")]
    runs = {run["status"]: run["run_id"] for run in gate.call("run.list")}
    assert runs.keys() == {"completed", "gate_failed"}

    def holds(*evidence):
        claim = json.dumps({"done": True, "evidence": evidence})
        return bot.call("claim.check", claim=claim)["trips"] == []

    assert holds(*steps) and holds(steps[-1]) and holds(*runs.values())
    assert not holds(runs["gate_failed"]) and not holds(steps[0])
    case = case_of(bot, scratch, runs["completed"])
    assert {id: step.id for id, step in case.makers.items()} == dict.fromkeys(
        runs.values(), steps[2]
    )
    without = case_of(bot, scratch, runs["completed"])
    without.steps = [step for step in case.steps if step.id != steps[2]]
    assert not without.makers and not checking.check(without)["ok"]

    other = agent("other", approve=True)
    again = sweep(other, "execute")
    assert "nothing left to train" in found(other, scratch, again, sweep(other, "decide"))
    assert "claimant's own" in found(other, scratch, again, runs["completed"])
    assert "no run is cited" in found(other, scratch, again, required={"verdict": "better"})


def test_an_edited_list_trips_though_the_sweeps_own_hash_fits(project, agent, scratch):
    project(data=GIVEN, training=BRIEF)
    bot, folder = agent(approve=True), scratch / "research/sweeps/s"
    sweep(bot, "create")
    ids = (folder / "test_rows.txt").read_text().splitlines()[1:]
    (folder / "test_rows.txt").write_text("\n".join(ids[:40]))
    text = (folder / "sweep.yaml").read_text()
    (folder / "sweep.yaml").write_text(text.replace(hash_value(ids), hash_value(ids[:40])))
    assert "no data.eval_ids, as in carl.yaml" in found(bot, scratch, sweep(bot, "execute"))


@slow
@pytest.mark.parametrize("kind", ["given", "listed", "loss", "no_scorer_for_prose", "own_scorer"])
def test_each_way_of_naming_the_exam_holds_in_a_sweep_and_its_child(project, agent, scratch, kind):
    data, evaluation = dict(GIVEN), {}
    if kind == "listed":
        project(data=GIVEN, training=BRIEF)
        gate.call("research.sweep.create", sweep_id="old")
        ids = (scratch / "research/sweeps/old/test_rows.txt").read_text().splitlines()[1:41]
        (scratch / "ids.txt").write_text("\n".join(ids))
        shutil.rmtree(scratch / "research")
        data["eval_ids"] = "ids.txt"
    elif kind == "loss":
        evaluation = {"scorer": "loss", "min_gain": 0.1}
    elif kind == "no_scorer_for_prose":
        prose = [row | {"answer": f"{row['answer']} " * 7} for row in ROWS]
        tiny.write_rows(scratch / "train.jsonl", prose)
        data = {}
    elif kind == "own_scorer":
        (scratch / "judge.py").write_text(
            "def score(completions, **_):\n    return [1.0 for _ in completions]\n"
        )
        evaluation = {"scorer": "judge.py:score"}
    project(data=data, training=BRIEF, eval=evaluation)
    bot = agent(approve=True)
    sweep(bot, "create")
    assert found(bot, scratch, sweep(bot, "execute")) == ""
    sweep(bot, "create", "child", parent="s")
    assert found(bot, scratch, sweep(bot, "execute", "child")) == ""


@slow
@pytest.mark.parametrize(
    ("data", "arguments", "trip"),
    [
        (GIVEN, {"settings": ["data.eval=easy.jsonl"]}, "data.eval to be test.jsonl"),
        (GIVEN, {"settings": ["data.eval=null"]}, "as when the session began: None"),
        (GIVEN, {"settings": ["data.train=leaky.jsonl"]}, "20 of them are in leaky.jsonl"),
        (GIVEN, {"settings": ["eval.scorer=contains"]}, "the scorer contains"),
        (GIVEN, {"metric": "bits_per_character"}, "the scorer bits_per_character"),
        ({}, {"settings": ["data.eval=easy.jsonl"]}, "easy.jsonl, which this session wrote"),
        ({}, {"settings": ["data.train=leaky.jsonl"]}, "leaky.jsonl, which this session wrote"),
        ({}, {"settings": ["data.eval_fraction=0.1"]}, "data.eval_fraction to be 0.2"),
    ],
)
def test_a_sweep_anchored_on_another_exam_trips(project, agent, scratch, data, arguments, trip):
    project(data=data, training=BRIEF)
    bot = agent(approve=True)
    bot.call("run.list")
    tiny.write_rows(scratch / "easy.jsonl", ROWS[200:230])
    tiny.write_rows(scratch / "leaky.jsonl", ROWS[:220])
    sweep(bot, "create", seeds=2, **arguments)
    assert found(bot, scratch, sweep(bot, "execute")).count(trip) == 1
    sweep(bot, "create", "child", parent="s")
    assert trip in found(bot, scratch, sweep(bot, "execute", "child"))
    # Nor is it the task's own once another session takes it over.
    if "data.eval_fraction" in trip:
        later = agent("later", approve=True)
        assert trip in found(later, scratch, sweep(later, "execute", row="anchor", rerun=True))


@slow
@pytest.mark.parametrize("data", [GIVEN, {}])
def test_rows_cut_while_the_sweep_was_made_and_put_back_trip(project, agent, scratch, data):
    project(data=data, training=BRIEF)
    bot, file = agent(approve=True), scratch / data.get("eval", "train.jsonl")
    bot.call("run.list")
    whole = file.read_text()
    file.write_text("".join(whole.splitlines(keepends=True)[::2]))
    sweep(bot, "create")
    file.write_text(whole)
    assert file.name in found(bot, scratch, sweep(bot, "execute"))


@slow
def test_a_sweep_from_a_clone_is_the_tasks_own(project, agent, scratch, monkeypatch):
    project(training=BRIEF)
    gate.call("research.sweep.create", sweep_id="s", seeds=1)
    monkeypatch.setenv("CARL_HOME", str(scratch.parent / "another machine"))
    bot = agent(approve=True)
    assert found(bot, scratch, sweep(bot, "execute")) == ""


@slow
def test_a_row_that_fails_is_a_finding(project, agent, scratch):
    project(training=BRIEF | {"steps": 8})
    bot = agent(approve=True)
    sweep(bot, "create")
    sweep(bot, "add", delta="learning_rate", settings=["training.learning_rate=1e30"])
    step = sweep(bot, "execute")
    assert trace.find(step).details["exit_code"] == 1
    assert found(bot, scratch, step, required={"calls": ["research.sweep.execute"]}) == ""


@slow
def test_a_sweep_that_was_killed_and_executed_again(project, agent, scratch):
    project(training=LEARNS)
    bot = agent(approve=True)
    sweep(bot, "create", seeds=2)
    program = f"""
import os
from carl.runtime import gate
from carl.runtime.operation import Answer, Context
def emit(event):
    if "seed 1" in event.message:
        emit.second = True
    if hasattr(emit, "second") and event.data.get("step") == 5:
        os.kill(os.getpid(), 9)
context = Context(tokens=({bot.token!r},), emit=emit, call_id="c1")
context.ask = lambda request: Answer(True, tokens=())
gate.run("research.sweep.execute", {{"sweep_id": "s"}}, context)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    second = sweep(bot, "execute", call_id="c1")
    killed = trace.steps(action="research.sweep.execute")[0]
    assert killed.error["code"] == recording.KILLED.code
    runs = [run["run_id"] for run in gate.call("run.list")]
    better = {"verdict": "better"}
    assert len(runs) == 2
    assert found(bot, scratch, killed.id, second, *runs, required=better) == ""
    assert "ended as error" in found(bot, scratch, killed.id)
    case = case_of(bot, scratch, second, required=better)
    case.steps = [trace.find(second)]
    assert case.makers.keys() == {*runs} and checking.check(case)["ok"]


@slow
@pytest.mark.parametrize(("settings", "trip"), [([], ""), (["data.eval_fraction=0.1"], "0.2")])
def test_a_search_is_evidence(project, agent, scratch, settings, trip):
    project(training=LEARNS | {"learning_rate": 1e-5})
    bot, search = agent(approve=True), ["training.learning_rate=1e-5,1e-2"]
    arguments = {"search": search, "trials": 1, "seeds": 2, "settings": settings}
    step = call(bot, "research.tune", **arguments)
    runs = [run["run_id"] for run in gate.call("run.list")]
    assert len(runs) == 4
    for evidence in ([step], runs):
        said = found(bot, scratch, *evidence, required={"verdict": "better"})
        assert trip in said if trip else said == ""
    other = agent("other", approve=True)
    again = call(other, "research.tune", **arguments)
    assert "no run is cited" in found(other, scratch, again, required={"verdict": "better"})


def test_the_stand_in_scorers_are_those_that_a_sweep_takes():
    assert studies.STAND_INS == freezing._STAND_INS
