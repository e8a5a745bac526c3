"""`carl eval`, and `eval.retain`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import carl as api
from tests import tiny

LEARNS = {"steps": 50, "learning_rate": 1e-2}
SCORES = "eval_candidate.jsonl"


def scores(lines):
    return [(line["id"], line["score"], line["completion"]) for line in lines]


def test_a_run_its_adapter_and_its_base_are_scored_and_compared(carl, project, scratch, tiny_model):
    project(training=LEARNS, preprocessing={"system_prompt": "think"})
    run = carl("train", "--json")
    gate, run_id = run.json["gate"], run.json["run_id"]

    again = carl("eval", "run", "last", "--json")
    assert scores(again.lines(SCORES)) == scores(run.lines(SCORES))
    assert (again.json["n"], again.json["mean"]) == (gate["n"], gate["candidate"])
    assert again.json["low"] < again.json["mean"] <= again.json["high"]
    assert (again.json["test_set"], again.json["warnings"]) == (gate["test_set"], [])

    # `last` is still the training run, since an evaluation has no model.
    before = carl("eval", "run", "last", "--before", "--json")
    assert scores(before.lines(SCORES)) == scores(run.lines("eval_baseline.jsonl"))
    copied = shutil.copytree(run.json["adapter_dir"], scratch / "copied")
    adapter = carl("eval", "run", copied, "--like", run_id, "--json")
    assert scores(adapter.lines(SCORES)) == scores(run.lines(SCORES))
    base = carl("eval", "run", tiny_model(), "--like", run_id, "--json").json

    keys = ("n", "baseline", "candidate", "gain", "low", "high", "verdict")
    for words in ([base["run_id"], run_id], [run_id], [before.json["run_dir"], "adapter.jsonl"]):
        shutil.copy(f"{adapter.json['run_dir']}/{SCORES}", "adapter.jsonl")
        found = carl("eval", "compare", *words, "--json").json
        assert [found[key] for key in keys] == [gate[key] for key in keys]
    backwards = carl("eval", "compare", run_id, base["run_id"])
    assert (backwards.code, "worse" in backwards.out) == (0, True)
    assert "95% interval" in carl("run", "show", "last").out
    assert carl("run", "list").out.count(" eval ") == 4

    by_loss = carl("eval", "run", run_id, "--scorer", "loss", "--json").json["run_id"]
    assert "scored by" in carl("eval", "compare", run_id, by_loss, "--json").error["message"]
    carl("eval", "run", run_id, "--scorer", "loss", "--before")
    fell = carl("eval", "compare", "last", by_loss, "--json").json
    assert (fell["verdict"], fell["candidate"] < fell["baseline"]) == ("better", True)


def test_rows_that_a_run_trained_on_are_left_out_and_changed_rows_refused(carl, project, scratch):
    project(training={"steps": 1}, data={"eval": "test.jsonl"})
    carl("train")
    tiny.write_rows(scratch / "mixed.jsonl", tiny.sorting_rows(300)[180:220])
    mixed = carl("eval", "run", "last", "--data", "mixed.jsonl", "--json").json
    assert mixed["n"] == 20
    assert "20 for a prompt that is also in the run's training" in mixed["warnings"][0]["message"]
    assert "every prompt" in carl("eval", "run", "last", "--data", "train.jsonl").err
    tiny.write_rows(scratch / "test.jsonl", tiny.sorting_rows(260)[201:])
    assert carl("eval", "run", "last", "--json").error["code"] == "carl.data.changed"


def test_what_earlier_runs_trained_on_is_known_through_adapters_and_exports(
    carl, project, scratch, tiny_model
):
    project(training={"steps": 5, "learning_rate": 1e-2}, data={"eval": "test.jsonl"})
    first = carl("train", "--json").json
    tiny.write_rows(scratch / "mixed.jsonl", tiny.sorting_rows(300)[180:220])
    assert carl("export", "last", "--format", "merged", "--output", "merged").code == 0
    for model in (["merged"], [tiny_model(), "--like", "last"]):
        assert carl("eval", "run", *model, "--data", "mixed.jsonl", "--json").json["n"] == 20

    data = {"train": "test.jsonl", "eval": "train.jsonl"}
    project(model={"start_adapter": first["adapter_dir"]}, data=data, training={"steps": 1})
    assert "200 of the 200 test rows" in carl("train", "--json").json["warnings"][0]["message"]
    assert "every prompt" in carl("eval", "run", "last", "--data", "mixed.jsonl").err
    assert "model.start_adapter" in carl("train", "--model", first["adapter_dir"]).err


def test_scores_on_other_terms_are_not_compared(carl, project, tiny_model, tmp_path):
    def compared(*both):
        runs = [carl("eval", "run", *words, "--data", "test.jsonl", "--json") for words in both]
        return carl("eval", "compare", *(run.json["run_id"] for run in runs)).err

    wordy = tiny.save_model(tmp_path / "m", template=tiny.CHAT_TEMPLATE.replace("<end>", ": <end>"))
    by_loss = [[model, "--scorer", "loss"] for model in (tiny_model(), wordy)]
    assert "different tokens" in compared(*by_loss)
    short = [tiny_model(), "--max-new-tokens", 2, "--pattern"]
    assert "regex '(a)'" in compared([*short, "(a)"], [*short, "(.*)"])


@pytest.mark.parametrize("size", [1, 4])
def test_five_rows_get_the_same_scores_at_any_batch_size(carl, project, scratch, monkeypatch, size):
    tiny.write_rows(scratch / "five.jsonl", tiny.sorting_rows(205)[200:])
    project(training={"steps": 10, "learning_rate": 1e-2}, data={"eval": "five.jsonl"})
    together = carl("train", "--json")
    assert (together.json["gate"]["verdict"], together.json["gate"]["n"]) == ("inconclusive", 5)
    assert together.json["gate"]["rows_needed"] >= 10
    monkeypatch.setattr("carl.evals.evaluate.Evaluator._batch_size", size)
    apart = carl("eval", "run", "last", "--json")
    assert scores(apart.lines(SCORES)) == scores(together.lines(SCORES))


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ([], "carl.usage.invalid"),
        (["--data", "test.jsonl", "--scorer", "exat"], "carl.usage.invalid"),
        (["--data", "test.jsonl", "--pattern", "("], "carl.usage.invalid"),
        (["--data", "test.jsonl", "--before"], "carl.usage.invalid"),
        (["--data", "test.jsonl", "--scorer", "numeric"], "carl.data.too_few_rows"),
        (["--data", "test.jsonl", "--scorer", "preference"], "carl.data.too_few_rows"),
        (["--data", "test.jsonl", "--columns", "answer="], "carl.data.columns"),
    ],
)
def test_a_mistake_leaves_no_run(carl, project, tiny_model, words, code):
    failed = carl("eval", "run", tiny_model(), *words, "--json")
    assert (failed.code, failed.error["code"]) == (2, code)
    assert carl("run", "list", "--json").json == []


def test_gold_replies_are_scored_against_themselves_before_training(carl, project, scratch):
    rows = [{"prompt": row["prompt"], "answer": "one two\n#### 3"} for row in tiny.sorting_rows(60)]
    tiny.write_rows(scratch / "train.jsonl", rows)
    quick = ("train", "--json", "--dry-run", "--no-estimate", "--set")
    assert carl(*quick, "eval.scorer=numeric").warning_codes == []
    assert carl(*quick, "eval.scorer=exact").warning_codes == ["carl.eval.gold_fails"]
    (scratch / "s.py").write_text("def zero(completion): return 0\ndef f(completion): return 1 / 0")
    assert carl(*quick, "eval.scorer=s.py:zero").warning_codes == ["carl.eval.gold_fails"]
    assert "ZeroDivisionError" in carl(*quick, "eval.scorer=s.py:f").error["message"]


def test_a_gain_that_costs_an_old_skill_fails_the_run(carl, project, scratch):
    rows = tiny.sorting_rows(700)
    tiny.write_rows(scratch / "retain.jsonl", rows[500:])
    project(training={"steps": 80, "learning_rate": 1e-2}, eval={"gate": "none"})
    skilled = carl("train", "--json").json["adapter_dir"]

    def relabelled(some):
        return [{"prompt": row["prompt"], "answer": f"{row['answer']} big"} for row in some]

    tiny.write_rows(scratch / "train.jsonl", relabelled(rows[:200]))
    project(model={"start_adapter": skilled}, training=LEARNS, eval={"retain": "retain.jsonl"})
    run = carl("train", "--json")
    gate, retain = run.json["gate"], run.json["gate"]["retain"]
    assert (run.code, gate["verdict"], gate["passed"]) == (3, "better", False)
    assert (retain["n"], retain["verdict"], retain["no_worse"]) == (200, "worse", False)
    assert len(run.lines("retain_candidate.jsonl")) == 200
    assert "Retained accuracy (exact), 200 rows" in carl("run", "show", "last").out

    kept = carl("train", "--json", "--set", "eval.retain.scorer=contains").json["gate"]
    assert (kept["passed"], kept["retain"]["no_worse"]) == (True, True)


def test_too_few_retain_rows_are_no_pass_and_say_so_beforehand(carl, project):
    project(training={"steps": 1, "learning_rate": 0}, eval={"retain": "test.jsonl"})
    run = carl("train", "--json")
    assert (run.code, run.warning_codes[0]) == (0, "carl.eval.few_rows")
    assert "not shown to be within 0.02" in run.json["gate"]["reasons"][-1]


@pytest.mark.parametrize(
    ("scorer", "rows", "expected", "unparsed"),
    [
        ("exact", [("Billing.", "billing"), ("", "billing"), (None, "a")], [1, 0, None], 0),
        ("contains", [("it is red", "red"), ("bored", "red"), ("a", ["a"])], [1, 0, None], 0),
        (
            "numeric",
            [("$1,000", 1000), ("1.50", "3/2"), ("?", "4"), ("4", "?")],
            [1, 1, 0, None],
            1,
        ),
        ("regex", [("ab1", r"\d$"), ("ab", r"\d$")], [1, 0], 0),
        ("json", [('{"a": 1}', {"a": 1}), ("{", {})], [1, 0], 1),
        ("s.py:f", [("abc", "a"), ("", "a"), ("exit", "a")], [1 / 3, None, None], 0),
    ],
)
def test_score(carl, scratch, scorer, rows, expected, unparsed):
    (scratch / "s.py").write_text(
        "import sys\n"
        "def f(completions, **_): return [sys.exit() if c == 'exit' else 1 / len(c) "
        "for c in completions]"
    )
    tiny.write_rows(scratch / "a.jsonl", [{"completion": c, "answer": a} for c, a in rows])
    found = carl("eval", "score", "a.jsonl", "--scorer", scorer, "--json")
    known = [score for score in expected if score is not None]
    assert (found.code, found.json["scores"], found.json["n"]) == (0, expected, len(rows))
    assert (found.json["unparsed"], found.json["errors"]) == (unparsed, expected.count(None))
    assert found.json["mean"] == pytest.approx(sum(known) / len(known))
    with ThreadPoolExecutor(1) as pool:
        threaded = pool.submit(api.call, "eval.score", file="a.jsonl", scorer=scorer).result()
    assert threaded == found.json


def test_a_broken_line_keeps_its_place_and_scores_can_be_compared(carl, scratch):
    (scratch / "a.jsonl").write_text('{"completion": "a", "answer": "a"}\n{"comp\n')
    found = carl("eval", "score", "a.jsonl", "--json").json
    assert (found["scores"], found["failures"][0]["line"]) == ([1, None], 2)
    (scratch / "a.csv").write_text(
        "id,old,new,gold\n" + "".join(f"q{n},a,b,b\n" for n in range(20))
    )
    for column in ("old", "new"):
        named = ("--columns", f"completion={column}", "--output", f"{column}.jsonl")
        assert carl("eval", "score", "a.csv", *named).code == 0
    assert carl("eval", "score", "a.csv", *named).code == 2
    assert carl("eval", "compare", "old.jsonl", "new.jsonl", "--json").json["gain"] == 1
    for name, answer in (("one", 1), ("two", 2)):
        tiny.write_rows(scratch / "b.jsonl", [{"completion": "1", "answer": answer}] * 12)
        carl("eval", "score", "b.jsonl", "--output", f"out/{name}.jsonl")
    assert "24 of 24 rows" in carl("eval", "compare", "out/one.jsonl", "out/two.jsonl").err
    assert "completion=A" in carl("eval", "score", "a.csv").err
    assert "carl eval run" in carl("eval", "score", "a.jsonl", "--scorer", "loss").err


@pytest.fixture
def compare(carl, scratch):
    def compare(a, b, *flags):
        for name, rows in (("a.jsonl", a), ("b.jsonl", b)):
            tiny.write_rows(scratch / name, [{"id": at, "score": score} for at, score in rows])
        return carl("eval", "compare", "a.jsonl", "b.jsonl", "--json", *flags)

    return compare


def test_rows_are_paired_by_id_and_not_by_order(compare):
    before = [(at, at) for at in range(30)]
    after = [(str(at), at + 0.1 + at % 2 / 10) for at in reversed(range(30))]
    found = compare(before, after).json
    assert (found["verdict"], found["gain"]) == ("better", pytest.approx(0.15))
    assert compare(before, after, "--lower-is-better").json["verdict"] == "worse"
    assert compare(before, after, "--min-gain", "0.2").json["verdict"] == "inconclusive"
    assert compare(before, after[5:]).error["code"] == "carl.eval.unpaired"
    found = compare(before, [*after[5:], (29, None)], "--common").json
    assert (found["n"], found["left_out"]) == (25, 5)


@pytest.mark.parametrize(
    ("rows", "says"),
    [
        ([], "no rows"),
        ([(1, 1), (1, 0)], "line 2: the id '1' is there twice"),
        ([(1, "high")], "not a number"),
        ([(1, "nan")], "line 1: the score is"),
        ([(2, 1)], "don't have a score in both"),
    ],
)
def test_scores_that_cannot_be_compared_say_why(compare, rows, says):
    refused = compare([(1, 1)], rows)
    assert (refused.code, says in refused.error["message"]) == (2, True)
