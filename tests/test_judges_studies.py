"""Judges in the commands that train many models: the tuner, `carl optimize` and `carl adapt`."""

from pathlib import Path

import pytest

from carl.engine.policy import Policy
from tests import tiny
from tests.judged import MODELS, verdict
from tests.judged import judges as judges
from tests.test_optimize import QUICKLY, halved_by_budget
from tests.test_optimize import clock as clock

pytestmark = pytest.mark.slow
SENTINELS = """
def never(completion):
    return 0

def right(completion, answer):
    return answer in completion

def patchy(completion, prompt):
    return None if len(prompt) % 5 == 0 else 1
"""


@pytest.fixture
def task(project, judges):
    Path("own.py").write_text(SENTINELS)

    def configure(sentinel, cap=50, **training):
        judge = {"models": [f"openai:{MODELS[1]}"], "sentinel": f"own.py:{sentinel}"}
        settings = {
            "scorer": "judge",
            "max_new_tokens": 2,
            "judge": judge | {"max_budget_usd": cap},
        }
        training = {"steps": 60, "learning_rate": 1e-2} | training
        project(data={"eval": "test.jsonl"}, training=training, eval=settings)

    return configure


def tune(carl, *more):
    search = ("--search", "training.learning_rate=1e-5,1e-2", "--trials", 1, "--seeds", 3)
    return carl("research", "tune", *search, *more)


@pytest.mark.parametrize(("sentinel", "outcome"), [("right", "better"), ("never", "unconfirmed")])
def test_the_tuners_winner_needs_the_sentinel(carl, task, judges, sentinel, outcome):
    task(sentinel, learning_rate=1e-5)
    found = tune(carl, "--json").json
    assert (found["confirmation"]["comparison"]["verdict"], found["outcome"]) == ("better", outcome)
    assert ("never decide alone" in found["summary"]) == (outcome == "unconfirmed")
    assert found["judge_cost"]["calls"] == len(judges.requests)


def test_one_cap_covers_all_of_a_search(carl, task, judges):
    task("right", cap=0.08, learning_rate=1e-5)
    done = tune(carl, "--json")
    assert (done.code, done.error["code"]) == (3, "carl.budget.cap_exceeded")
    spent = sum(3 * sum(it.values()) + 12 * it["output_tokens"] for it in judges.usages) / 1e6
    assert 0.04 < spent <= 0.08


def test_optimize_keeps_nothing_that_the_sentinel_finds_worse(
    carl, task, judges, clock, monkeypatch
):
    task("right")
    clock(halved_by_budget)
    judges.otherwise = verdict("PASS")
    backward = Policy._backward

    def broken(self, output, gradient=None):
        wrong = gradient is not None and self.path.token_budget == 64
        backward(self, output, -gradient if wrong else gradient)

    monkeypatch.setattr(Policy, "_backward", broken)
    found = carl("optimize", "--only", "token_budget=64", *QUICKLY).json
    (tried,) = found["tried"]
    assert (tried["decision"], tried["quality"]["measure"]) == ("worse", "the judges' sentinel")
    assert found["judge_cost"]["calls"] == len(judges.requests) > 0


@pytest.mark.parametrize(("sentinel", "kept"), [("right", True), ("patchy", False)])
def test_adapt_keeps_a_copy_only_if_the_sentinel_scored_it(carl, task, judges, sentinel, kept):
    task(sentinel)
    rows = tiny.sorting_rows(600)
    tiny.write_rows(Path("prompts.jsonl"), [{"prompt": it["prompt"]} for it in rows[260:280]])
    tiny.write_rows(Path("dev.jsonl"), rows[300:])
    assert carl("train", "--json").json["gate"]
    before = len(judges.requests)
    words = ["adapt", "last", "--data", "prompts.jsonl", "--dev", "dev.jsonl"]
    words += ["--keep-if", "no-worse", "--learning-rate", "1e-7"]
    words += ["--liquid-from", "0.01", "--crystalline-from", "0.02"]
    found = carl(*words, "--json").json
    assert found.get("kept") is kept, found
    assert found["judge_cost"]["calls"] == len(judges.requests) - before > 0
    if not kept:
        assert "sentinel" in found["comparison"]["reasons"][0]
        assert "verdicts were cached" in carl(*words).out
