"""`carl eval review`, and judges in training."""

import json
import shutil
from pathlib import Path

import pytest

from carl_core.errors import Refused
from tests import tiny
from tests.judged import MODELS, ROWS, fenced, flags, lines, verdict
from tests.judged import judges as judges
from tests.judged import score as score
from tests.sweeping import Sweeping
from tests.test_wizards import CTRL_C, DOWN, ENTER, converse

slow = pytest.mark.slow
PANEL = {"models": [f"openai:{model}" for model in MODELS]}
LEARNS = {"steps": 60, "learning_rate": 1e-2}


@pytest.fixture
def doubts(carl, judges, score):
    """The judges pass everything, and the sentinel fails the second row and the fourth."""
    judges.otherwise = verdict("PASS")
    score()
    return [row["id"] for row in carl("eval", "review", "--json").json["rows"]]


def test_answers_make_a_new_version_that_scores_differently(carl, score, doubts, scratch, agent):
    old = (scratch / "said.jsonl").read_bytes()
    assert "It is Quito." in carl("eval", "review").out
    bot = agent()
    assert [row["line"] for row in bot.call("eval.review")["rows"]] == [2, 4]
    with pytest.raises(Refused, match="Only a person"):
        bot.call("eval.review", passes=[doubts[0]])
    first = carl("eval", "review", "--fail", doubts[0][:5], "--json").json
    assert [row["id"] for row in first["rows"]] == doubts[1:]
    assert (
        "said.v3.jsonl: version 3" in carl("eval", "review", "--correct", f"{doubts[1]}=Austen").out
    )
    assert (scratch / "said.jsonl").read_bytes() == old
    found = score(file="said.v3.jsonl").json
    assert (found["scores"], found["judging"]["review"]["rows"]) == ([1, 0, 1, 1], 0)
    assert found["judging"]["outcomes"]["reviewed"] == 1
    other = score("--rubric", "Is polite.", file="said.v3.jsonl")
    assert (other.json["mean"], other.warning_codes) == (1, ["carl.judge.other_rubric"])


@slow
def test_answers_from_a_file(carl, doubts, scratch):
    (scratch / "mine.csv").write_text(f"id;Ruling\n{doubts[0]};Drop\n{doubts[1]};\n")
    found = carl("eval", "review", "--answers", "mine.csv", "--output", "new.jsonl", "--json").json
    assert [row["prompt"] for row in lines("new.jsonl")] == [ROWS[at]["prompt"] for at in (0, 2, 3)]
    assert [row["id"] for row in found["rows"]] == doubts[1:]


@slow
def test_bad_answers_write_nothing(carl, doubts, scratch):
    (scratch / "mine.csv").write_text(f"id,ruling\n{doubts[0]},maybe\n")
    before = {*scratch.iterdir()}
    for *words, said in (
        ("--pass", doubts[0], "--fail", "zzz", "no row"),
        ("--pass", doubts[0], "--fail", doubts[0], "two different"),
        ("--correct", doubts[0], "gives no answer"),
        ("--answers", "mine.csv", "line 2"),
        ("--pass", doubts[0], "--output", "said.jsonl", "is taken"),
        ("ffff", "has the id"),
    ):
        done = carl("eval", "review", *words, "--json")
        assert done.code == 2 and said in done.error["message"]
    tiny.write_rows(scratch / "said.jsonl", ROWS[::-1])
    assert (
        carl("eval", "review", "--pass", doubts[0], "--json").error["code"] == "carl.data.changed"
    )
    assert {*scratch.iterdir()} == before and carl("eval", "review", "--json").json["answered"] == 0


@slow
def test_the_wizard_keeps_what_was_answered_before_ctrl_c(doubts):
    code, shown = converse(["eval", "review"], ("1 of 2", DOWN + DOWN + ENTER), ("2 of 2", CTRL_C))
    assert code == 0 and "It is Quito." in shown and "1 in doubt, 1 answered" in shown
    assert lines("said.v2.jsonl")[1]["carl_review"]["rulings"][0]["ruling"] == "fail"


def configure(project, training=LEARNS, data=None, **judge):
    settings = {"scorer": "judge", "gate": "metric", "max_new_tokens": 4, "judge": PANEL | judge}
    project(training=training, data=data or {}, eval=settings)


@slow
def test_a_run_is_judged_and_its_settings_carry(carl, project, judges, scratch):
    configure(project, rubric="Names the kind.")
    run = carl("train", "--json").json
    gate, paid = run["gate"], len(judges.requests)
    assert (gate["passed"], gate["sentinel"]["verdict"]) == (True, "better")
    assert run["judge_cost"]["calls"] == paid <= 6 * gate["n"]
    shown = carl("run", "show", "last").out
    assert all(word in shown for word in ("Sentinel", "Agreement", "Cost", "claude-a"))
    (scratch / "carl.yaml").write_text("{}")
    again = carl("eval", "run", run["run_id"], "--json").json
    assert (again["mean"], len(judges.requests)) == (gate["candidate"], paid)
    assert carl("eval", "compare", run["run_id"], again["run_id"], "--json").json["gain"] == 0
    other = carl("eval", "run", run["run_id"], *flags(models=MODELS[:2]), "--json").json
    assert len(judges.requests) == paid and "Bootstrap" in carl("run", "show", "last").out
    assert carl("eval", "compare", run["run_id"], other["run_id"], "--json").code == 2
    duel = carl("eval", "compare", run["run_id"], "--head-to-head", "--json").json
    assert (duel["verdict"], duel["gain"]) == ("better", pytest.approx(gate["gain"]))
    assert "Names the kind." in json.dumps(judges.requests[-1])
    failures = carl("eval", "failures", run["run_id"], "--data", "test.jsonl", "--json")
    assert (failures.code, failures.json["scorer"]) == (0, "judge")


@slow
def test_the_judges_alone_cannot_pass_the_gate_and_a_review_can(carl, project, judges, scratch):
    (scratch / "own.py").write_text("def never(completion):\n    return 0\n")
    configure(project, sentinel="own.py:never")
    done = carl("train", "--json")
    gate, id = done.json["gate"], done.json["run_id"]
    assert (done.code, gate["verdict"]) == (3, "better")
    assert "never gate alone" in " ".join(gate["reasons"])
    ids = [row["id"] for row in carl("eval", "review", id, "--json").json["rows"]]
    made = carl("eval", "review", id, "--pass", ",".join(ids[1:]), "--fail", ids[0], "--json")
    made = made.json["new_version"]
    assert made["descends_from"] == gate["test_set"] != made["test_set"]

    later = carl("eval", "run", id, "--data", made["path"], "--json").json
    assert later["mean"] == pytest.approx(gate["candidate"] - 1 / gate["n"])
    assert (later["test_set"], later["test_set_uses"]) == (made["test_set"], 2)
    refused = carl("eval", "compare", id, later["run_id"], "--json")
    assert "different versions" in refused.error["message"]
    sets = ["--set", f"data.eval={made['path']}", "--set", f"data.eval_ids={made['ids']}"]
    again = carl("train", *sets, "--json").json["gate"]
    assert (again["passed"], again["n"], again["test_set_uses"]) == (True, gate["n"], 3)


@slow
def test_a_sentinel_that_falls_fails_a_run_that_set_no_gate(carl, project, judges, scratch):
    code = "def wrong(completion, answer):\n    return answer not in completion\n"
    (scratch / "own.py").write_text(code)
    configure(project, sentinel="own.py:wrong")
    done = carl("train", "--set", "eval.gate=null", "--json")
    assert (done.code, done.json["gate"]["sentinel"]["verdict"]) == (3, "worse")


@slow
def test_judges_as_a_reward_and_a_dry_run_asks_none(carl, project, judges):
    grpo = {"method": "grpo", "steps": 2, "batch_size": 2, "group_size": 4, "max_new_tokens": 3}
    project(training=grpo | {"rewards": "judge"}, eval={"gate": "none", "judge": PANEL})
    judges.otherwise = lambda body: verdict(["PASS", "FAIL"][len(fenced(body)["answer"]) % 2])
    assert "A dry run asks none" in carl("train", "--dry-run").out and not judges.headers
    done = carl("train", "--json")
    assert done.json["judge_cost"]["calls"] == len(judges.requests) <= 2 * 2 * 4 * 3
    assert any(0 < line["reward"] < 1 and line["grad_norm"] for line in done.history)


@slow
def test_a_run_that_meets_the_cap_can_be_resumed(carl, project, judges):
    configure(project, {"steps": 2}, max_budget_usd=0.07)
    done = carl("train", "--json")
    assert (done.code, done.error["code"]) == (3, "carl.budget.cap_exceeded")
    for _ in range(6):
        if (done := carl("train", "--resume", "last", "--json")).json.get("gate"):
            break
    asked = [json.dumps(body) for body in judges.requests]
    assert done.json["gate"]["n"] and len(asked) == len({*asked})


@slow
def test_a_sweep_locks_the_judges_and_keeps_nothing_on_their_word(carl, project, judges, scratch):
    (scratch / "own.py").write_text("def never(completion):\n    return 0\n")
    configure(project, {"steps": 60, "learning_rate": 1e-5}, sentinel="own.py:never")
    sweep = Sweeping(carl)
    sweep.ok("create")
    sweep.add("learning_rate", "training.learning_rate=1e-2")
    (row,) = sweep.ok("execute")["rows"]
    assert row["comparison"]["verdict"] == "better"
    assert "sentinel" in [each["code"] for each in row["confounders"] if each["blocking"]]
    shutil.copy("own.py", "kept.py")
    Path("own.py").write_text("def never(completion):\n    return 1\n")
    assert "carl.sweep.scorer_changed" in sweep.problems()
    shutil.copy("kept.py", "own.py")
    assert sweep.problems() == []
    sweep.replace("sweep.yaml", MODELS[0], "claude-z")
    assert sweep.problems()
