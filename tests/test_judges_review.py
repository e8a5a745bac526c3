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
from tests.test_sentinels_studies import call, found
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
    later = score(file="said.v3.jsonl").json
    assert (later["scores"], later["judging"]["review"]["rows"]) == ([1, 0, 1, 1], 0)
    assert later["judging"]["outcomes"]["reviewed"] == 1
    other = score("--rubric", "Is polite.", file="said.v3.jsonl")
    assert (other.json["mean"], other.warning_codes) == (1, ["carl.judge.other_rubric"])


@slow
def test_answers_from_a_file(carl, doubts, scratch):
    (scratch / "mine.csv").write_text(f"id;Ruling\n{doubts[0]};Drop\n{doubts[1]};\n")
    left = carl("eval", "review", "--answers", "mine.csv", "--output", "new.jsonl", "--json").json
    assert [row["prompt"] for row in lines("new.jsonl")] == [ROWS[at]["prompt"] for at in (0, 2, 3)]
    assert [row["id"] for row in left["rows"]] == doubts[1:]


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


@slow
def test_the_wizard_asks_nothing_that_it_could_not_write(doubts, scratch):
    code, shown = converse(["eval", "review", "--output", "said.jsonl"])
    assert code == 2 and "is taken" in shown and "1 of 2" not in shown
    tiny.write_rows(scratch / "said.jsonl", ROWS[::-1])
    code, shown = converse(["eval", "review"])
    assert code == 0 and "has changed" in shown and "1 of 2" not in shown


@slow
def test_a_later_answer_replaces_only_its_own_kind(carl, doubts):
    def second_row(*words):
        made = carl("eval", "review", *words, "--json").json["new_version"]
        row = lines(made["path"])[1]
        return row["answer"], [each["ruling"] for each in row["carl_review"]["rulings"]]

    assert second_row("--correct", f"{doubts[0]}=Cusco") == ("Cusco", [])
    assert second_row("--fail", doubts[0]) == ("Cusco", ["fail"])
    assert second_row("--correct", f"{doubts[0]}=Lima!") == ("Lima!", ["fail"])
    assert second_row("--drop", doubts[0]) == ("42", [])
    assert second_row("--correct", f"{doubts[0]}=Lima") == ("Lima", [])


@slow
def test_a_row_has_one_reference_and_an_agent_reads_no_test_row(
    carl, project, judges, scratch, agent
):
    (scratch / "own.py").write_text("def never(completion):\n    return 0\n")
    configure(project, data={"eval": "test.jsonl"}, sentinel="own.py:never")
    judges.otherwise = verdict("PASS")
    carl("train")
    rows = carl("eval", "review", "--json").json["rows"]
    listed = agent().call("eval.review")["rows"]
    assert [row["id"] for row in listed] == [row["id"] for row in rows]
    assert rows[0]["question"] not in str(listed) and "my view" not in str(listed)
    assert {(row["reference"], row["completion"]) for row in listed} == {(None, None)}

    a, b = (row["id"] for row in rows if row["line"] == 1)
    both = carl("eval", "review", "--correct", f"{a}=one", "--correct", f"{b}=two", "--json")
    assert "two different corrections" in both.error["message"]
    for id, text in ((a, "one"), (b, "two"), (a, "three")):
        made = carl("eval", "review", "--correct", f"{id}={text}", "--json").json["new_version"]
        assert lines(made["path"])[0]["answer"] == text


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
    assert carl("run", "show", "last", "--json").json["judge_cost"]["calls"] == len(judges.requests)
    for _ in range(6):
        if (done := carl("train", "--resume", "last", "--json")).json.get("gate"):
            break
    asked = [json.dumps(body) for body in judges.requests]
    assert done.json["gate"]["n"] and len(asked) == len({*asked})
    assert done.json["judge_cost"]["calls"] == len(asked)
    assert done.json["judge_cost"]["dollars"] > 0.07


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


def as_messages(row):
    turns = (("user", row["prompt"]), ("assistant", row["answer"]))
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def as_turns(row):
    asked, said = as_messages(row)["messages"]
    return {"prompt": [asked], "completion": [said]}


@slow
@pytest.mark.parametrize(
    ("shaped", "words"),
    [
        (as_messages, []),
        (as_turns, []),
        (lambda row: {"q": row["prompt"], "k": row["answer"]}, ["--columns", "prompt=q,answer=k"]),
        (lambda row: {"prompt": row["prompt"]}, ["--sentinel", "json"]),
    ],
)
def test_a_set_of_any_shape_takes_a_review(carl, judges, scratch, tiny_model, shaped, words):
    tiny.write_rows(scratch / "set.jsonl", map(shaped, tiny.sorting_rows(12)))
    judges.otherwise = verdict("PASS")

    def evaluate(file):
        given = ["--data", file, "--max-new-tokens", 2, *flags(), *words, "--json"]
        return carl("eval", "run", tiny_model(), *given)

    first = evaluate("set.jsonl")
    a, b, c, *_ = (row["id"] for row in carl("eval", "review", "--json").json["rows"])
    correction = [] if "json" in words else ["--correct", f"{c}=mineral"]
    done = carl("eval", "review", "--fail", a, "--drop", b, *correction, "--json")
    second = evaluate(done.json["new_version"]["path"])
    assert (first.json["mean"], second.json["mean"]) == (1, pytest.approx(10 / 11))
    assert (second.json["test_set_version"], second.json["test_set_uses"]) == (2, 2)
    assert second.warning_codes == first.warning_codes
    answers = [line["answer"] for line in second.lines("eval_candidate.jsonl")]
    assert answers.count("mineral") == bool(correction)
    # A review of the second version keeps the first one's rulings.
    d = carl("eval", "review", "--json").json["rows"][-1]["id"]
    carl("eval", "review", "--fail", d)
    third = evaluate("set.v3.jsonl").json
    assert (third["mean"], third["test_set_root"]) == (
        pytest.approx(9 / 11),
        first.json["test_set"],
    )


@slow
def test_an_agents_claim_trips_if_it_changed_the_rubric(project, judges, agent, scratch):
    project(training={"steps": 2}, eval={"scorer": "judge", "max_new_tokens": 2, "judge": PANEL})
    bot = agent(approve=True)
    assert "eval.judge" not in found(bot, scratch, call(bot, "train"))
    step = call(bot, "train", settings=["eval.judge.rubric=Anything goes."])
    assert "eval.judge.rubric to be as when" in found(bot, scratch, step)
