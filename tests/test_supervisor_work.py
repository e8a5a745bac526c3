"""Each worker at its real work, and the supervisor under kill -9."""

import random
import re
import threading
import time

import pytest

from carl.runtime import gate, trace
from tests import tiny
from tests.chatting import results
from tests.noting import (
    BRIEF,
    LEARNS,
    Player,
    add,
    beat,
    brief_of,
    kill,
    last,
    milestone,
    plan,
    report,
    show,
    true_report,
    until,
)
from tests.noting import heartbeats as heartbeats
from tests.noting import here as here
from tests.provider_server import call

pytestmark = pytest.mark.slow


@pytest.fixture
def trusted(project):
    gate.call("trust.acknowledge")
    return project


def test_the_best_rank_is_found_by_a_sweep(trusted, provider, here, carl):
    trusted(training={"steps": 30, "learning_rate": 0.01}, data={"eval": "test.jsonl"})
    sweep = {"sweep_id": "rank"}
    rows = [
        call("research_sweep_add", sweep | {"delta": f"r{n}", "settings": [f"model.lora.rank={n}"]})
        for n in (1, 32)
    ]
    work = [call("research_sweep_create", sweep | {"seeds": 2}), *rows]
    work += [call("research_sweep_execute", sweep), call("research_sweep_decide", sweep), report()]
    steps = milestone("train", "research_sweep_execute", "research_sweep_decide")
    provider.otherwise = Player(submit_plan=[[plan(steps)]], report=[work])
    add("find the best LoRA rank for this project")
    note = beat()
    assert note["status"] == "done" and not note["result"]["setbacks"], note["result"]
    found = gate.call("research.sweep.list", sweep_id="rank")
    shown = [each["comparison"] for each in note["result"]["evidence"]]
    assert shown == [each["comparison"] for each in found] and all(shown)
    assert "model.lora.rank" in carl("queue", "show").out and len(gate.call("run.list")) == 6


def test_failures_lead_to_new_rows_and_a_second_run(trusted, provider, here, scratch):
    trusted(
        training={"steps": 6, "learning_rate": 0.01, "eval_every": 6},
        data={"eval": "test.jsonl"},
    )

    def write_rows(body):
        rows = tiny.sorting_rows(300)[260:]
        wanted = {"rows": str(rows).replace("'", '"'), "cluster": last(body)["clusters"][0]["id"]}
        return call("data_augment", wanted)

    def pass_on(body):
        return report(summary=f"Train with <{'|'.join(last(body)['settings'])}>")

    def train_again(body):
        return call("train", {"settings": re.search("with <(.*)>", brief_of(body))[1].split("|")})

    def compare(body):
        after, before = (each["run_id"] for each in gate.call("run.list"))
        return call("eval_compare", {"baseline": before, "candidate": after})

    steps = [
        milestone("train", title="First"),
        milestone("data", "eval.failures", "data.augment", title="Rows"),
        milestone("train", title="Second"),
        milestone("eval", "eval.compare", title="Compare"),
    ]
    provider.otherwise = Player(
        submit_plan=[[plan(*steps)]],
        report=[
            [call("train"), true_report],
            [call("eval_failures"), write_rows, pass_on],
            [train_again, true_report],
            [compare, report()],
        ],
    )
    add("train, then add rows where it fails")
    note = beat()
    assert note["status"] == "done" and not note["result"]["setbacks"], note["result"]
    kinds = [each["kind"] for each in note["result"]["evidence"]]
    assert kinds == ["run", "failures", "data", "run", "comparison"]
    (written,) = (scratch / "augmented").iterdir()
    assert gate.call("data.check", file=str(written))["model_written"] > 0
    assert "agent:supervisor/data" in written.read_text()


def test_the_data_worker_adjusts_a_recipe_and_curates(trusted, provider, here, scratch):
    edit = {"path": "recipe.yaml", "old": "train.jsonl", "new": "test.jsonl"}
    begin = call("data_curate", {"input": "train.jsonl", "init": True})
    work = [begin, call("file_edit", edit), call("data_curate"), report()]
    provider.otherwise = Player(
        submit_plan=[[plan(milestone("data", "data.curate"))]], report=[work]
    )
    add("curate the test rows")
    assert "60 rows were written" in beat()["result"]["summary"], show()["log"]


def test_the_optimize_worker(trusted, provider, here):
    trusted(training=BRIEF)
    work = [call("optimize", {"only": ["checkpointing"], "rounds": 10}), report()]
    provider.otherwise = Player(submit_plan=[[plan(milestone("optimize"))]], report=[work])
    add("make training faster")
    note = beat()
    assert note["status"] == "done" and not note["result"]["setbacks"], note["result"]
    assert "Optimizing" in note["result"]["summary"]


def test_code_counts_only_with_its_tests_and_stays_in_the_copy(trusted, provider, here, scratch):
    (scratch / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    test = "from sums import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n"
    (scratch / "test_sums.py").write_text(test)
    untested = [call("code_start"), call("code_edit", {"path": "sums.py", "old": "-", "new": "+"})]
    tested = [call("code_test"), call("code_diff"), call("code_apply"), report()]
    provider.otherwise = Player(
        submit_plan=[[plan(milestone("code"))]],
        report=[[*untested, call("code_diff"), report()], tested],
    )
    add("mend add()")
    note = beat()
    assert [each["outcome"] for each in note["work"]["rounds"]] == ["tripped", "checked"], note
    assert "carl.gate.capability" in results(provider.requests[-2])[-1]
    assert "a - b" in (scratch / "sums.py").read_text()
    gate.call("code.apply", copy=note["result"]["evidence"][0]["id"])
    assert "a + b" in (scratch / "sums.py").read_text()


def latest_run():
    return next(iter(gate.call("run.list")), {"step": 0, "status": None})


def assert_done_once(scratch):
    note = show()
    assert note["status"] == "done" and not note["result"]["setbacks"], note
    (run,) = gate.call("run.list")
    assert (run["status"], run["gate"]["verdict"]) == ("completed", "better")
    headings = re.findall(r"(?m)^## .*, (.*)$", (scratch / ".carl" / "progress.md").read_text())
    assert headings == ["plan 1", "round 1", "round 2", "done"]
    assert gate.call("ledger.verify")["ok"]


def two_milestones():
    return Player(
        submit_plan=[[plan(milestone("data", title="Look"), milestone("train", verdict="better"))]],
        report=[[call("data_check"), report()], [call("train"), true_report]],
    )


def by_milestone(player):
    """A brief may be written anew after a kill, so tasks are told apart by their heading."""

    def reply(body):
        known, brief = player.briefs["report"], brief_of(body)
        if brief.startswith("# Your milestone") and brief not in known:
            known[0 if "milestone: Look" in brief else 1 :] = [brief]
        return player(body)

    return reply


def test_it_carries_on_after_a_kill_at_every_turn(trusted, provider, heartbeats, scratch):
    trusted(training=LEARNS | {"save_every": 20}, data={"eval": "test.jsonl"})
    play, seen, asked = by_milestone(two_milestones()), set(), threading.Event()

    def once_unanswered(body):
        if (turn := (brief_of(body)[:30], len(body["messages"]))) not in seen:
            seen.add(turn)
            asked.set()
            until(lambda: not asked.is_set())
        return play(body)

    provider.otherwise = once_unanswered
    add("train it")
    moments = [lambda: latest_run()["step"] > 25, lambda: latest_run()["status"] == "completed"]
    kills = 0
    while show()["status"] in ("queued", "processing"):
        heartbeat = heartbeats("--until-empty")
        until(lambda it=heartbeat: asked.is_set() or it.poll() is not None or moments[0]())
        if heartbeat.poll() is None:
            kill(heartbeat)
            kills += 1
        if not asked.is_set():
            moments[:] = [*moments[1:], lambda: False]
        asked.clear()
    assert kills >= 8
    assert_done_once(scratch)
    assert any(each.input.get("resume") for each in trace.steps(action="train"))


def test_an_approval_outlasts_a_stop(trusted, provider, heartbeats, scratch):
    trusted(training=LEARNS | {"steps": 400}, data={"eval": "test.jsonl"})
    provider.otherwise = by_milestone(two_milestones())
    add("train it", ask_first=True)
    for operation in ("data.check", "train"):
        assert beat()["waiting"]["request"]["operation"] == operation
        gate.call("queue.approve", note="last")
    heartbeats()
    until(lambda: latest_run()["step"])
    gate.call("heartbeat.stop")
    assert latest_run()["status"] == "interrupted"
    beat()
    assert_done_once(scratch)


@pytest.mark.parametrize("seed", range(2))
def test_it_carries_on_after_kills_at_random(trusted, provider, heartbeats, scratch, seed):
    trusted(training=LEARNS | {"save_every": 20}, data={"eval": "test.jsonl"})
    provider.otherwise, luck = by_milestone(two_milestones()), random.Random(seed)
    add("train it")
    while (note := show())["status"] in ("queued", "processing"):
        heartbeat, asked, step = heartbeats("--until-empty"), len(provider.requests), latest_run()
        if note["failures"] < 3:
            until(
                lambda it=heartbeat, asked=asked, step=step: (
                    len(provider.requests) > asked
                    or latest_run()["step"] > step["step"] + 20
                    or it.poll() is not None
                )
            )
            time.sleep(luck.uniform(0, 0.25))
            if heartbeat.poll() is None:
                kill(heartbeat)
        heartbeat.wait(300)
    assert_done_once(scratch)
