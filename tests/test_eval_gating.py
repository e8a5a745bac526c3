"""`carl eval gate`."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from carl_core.errors import Refused
from tests import judged, tiny
from tests.conftest import COMMAND

LEARNS = {"steps": 60, "learning_rate": 1e-2, "batch_size": 16}


@pytest.fixture(autouse=True)
def no_job_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def scores(name, values, ids=None):
    rows = [{"id": ids[at] if ids else f"q{at}", "score": each} for at, each in enumerate(values)]
    return str(tiny.write_rows(Path(name), rows))


def pair(right, fixed, broken, wrong):
    before = [1] * right + [0] * fixed + [1] * broken + [0] * wrong
    after = [1] * right + [1] * fixed + [0] * broken + [0] * wrong
    return scores("before.jsonl", before), scores("after.jsonl", after)


def failing(done):
    return [each["code"] for each in done.json["findings"] if each["fails"]]


@pytest.mark.parametrize(
    ("counts", "verdict", "codes"),
    [
        ((50, 30, 1, 19), "better", (0, 0, 0)),
        ((50, 1, 30, 19), "worse", (3, 3, 3)),
        ((50, 4, 6, 40), "inconclusive", (0, 3, 3)),
        ((300, 2, 1, 300), "inconclusive", (0, 0, 3)),
        ((0, 0, 9, 0), "inconclusive", (3, 3, 3)),
    ],
)
def test_each_demand(carl, counts, verdict, codes):
    files = pair(*counts)
    for demand, code in zip(("no-regression", "no-worse", "better"), codes, strict=True):
        done = carl("eval", "gate", *files, "--require", demand, "--json")
        assert (done.code, done.json["verdict"]) == (code, verdict)
        assert done.json["passed"] == (not code) == (not done.json["reasons"])


def test_the_rows_that_it_asks_for_would_settle_it(carl):
    done = carl("eval", "gate", *pair(50, 5, 5, 40), "--json")
    assert done.json["headline"] == "Passed, but inconclusive"
    needed = int(done.json["notes"][0].partition("about ")[2].split()[0])
    times = needed // 100 + 1
    more = pair(50 * times, 5 * times, 5 * times, 40 * times)
    assert carl("eval", "gate", *more, "--require", "no-worse").code == 0
    assert carl("eval", "gate", *pair(50, 5, 5, 40), "--require=no-worse", "--margin=0.1").code == 0


@pytest.mark.parametrize("tail", [[], [None] * 10])
def test_rows_that_lost_their_score_fail_it(carl, tail):
    files = scores("a.jsonl", [1] * 40), scores("b.jsonl", [1] * 30 + tail)
    done = carl("eval", "gate", *files, "--json")
    assert (done.code, failing(done)) == (3, ["carl.eval.lost_scores"])
    allowed = carl("eval", "gate", *files, "--common")
    assert allowed.code == 0 and "10 of the baseline's rows" in allowed.out
    grown = carl("eval", "gate", *reversed(files))
    assert grown.code == 0 and "10 rows that the baseline has no score for" in grown.out


def test_a_loss_that_rose_is_a_regression(carl):
    files = [scores(f"{it}.jsonl", [it + at / 100 for at in range(20)]) for it in (1, 2)]
    assert carl("eval", "gate", *files).code == 0
    assert carl("eval", "gate", *files, "--lower-is-better").code == 3


def test_one_summary_goes_everywhere(carl, monkeypatch):
    Path("job.md").write_text("An earlier step's.")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md")
    files = pair(50, 1, 30, 19)
    done = carl("eval", "gate", *files, "--summary", "out/gate.md", "--json")
    said = done.json["markdown"]
    assert "Failed" in said and "-29.0 points" in said
    assert Path("out/gate.md").read_text() == said
    assert Path("job.md").read_text() == f"An earlier step's.\n{said}"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md/under-a-file")
    piped = carl("eval", "gate", *files)
    assert (piped.code, piped.out) == (3, said)
    assert "can't be written" in piped.err


def test_text_stays_text(carl):
    nasty = ["<img src=x> `|[a](https://a.example) @team #1\n# Hi \x1b[31m ##[error]", "</details>"]
    ids = [*(f"{each}{at}" for at in range(15) for each in nasty)]
    files = scores("<b>a.jsonl", [1] * 30, ids), scores("b.jsonl", [None] + [0] * 29, ids)
    said = carl("eval", "gate", *files, "--json").json["markdown"]
    page = MarkdownIt("commonmark").enable("table").render(said)
    assert not any(each in page for each in ("<img", "<a ", "<b>", "<h1", "\x1b", "##["))
    assert page.count("</details>") == 1 and page.count("<tr>") == 3 + 11
    reason = next(line for line in said.splitlines() if "no score" in line)
    assert "@team" not in reason and "://" not in reason


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--require", "good"], "no-worse"),
        (["--margin", "-1"], "0 or more"),
        (["--min-gain", "nan"], "0 or more"),
        (["--scorer", "exact"], "--data"),
        (["--summary", "before.jsonl"], "inputs"),
        (["--data", "before.jsonl"], "one is a model"),
    ],
)
def test_bad_usage(carl, words, said):
    done = carl("eval", "gate", *pair(20, 0, 0, 0), *words)
    assert done.code == 2 and said in done.err
    assert len(Path("before.jsonl").read_text().splitlines()) == 20


def test_an_agent_sees_no_rows_and_writes_nowhere_else(agent, tmp_path):
    before, after = pair(50, 1, 30, 19)
    bot = agent()
    found = bot.call("eval.gate", baseline=before, candidate=after)
    assert not found["passed"] and not found["worsened_rows"] and "q51" not in found["markdown"]
    with pytest.raises(Refused):
        bot.call("eval.gate", baseline=before, candidate=after, summary=str(tmp_path / "x.md"))


@pytest.mark.slow
def test_a_terminal_gets_markdown_only_if_asked():
    def shown(*flags):
        ours, theirs = pty.openpty()
        subprocess.run([COMMAND, "eval", "gate", *pair(9, 0, 9, 0), *flags], stdout=theirs)
        said = os.read(ours, 1 << 16).decode()
        os.close(ours), os.close(theirs)
        return said

    assert "Verdict" in shown() and "###" not in shown()
    assert "### Eval gate. Failed" in shown("--markdown")


def edited(run, **changes):
    file = Path(run["run_dir"]) / "run.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"gate": run["gate"] | changes}))


@pytest.mark.slow
def test_runs_and_models(carl, project, tiny_model):
    project(training=LEARNS)
    run = carl("train", "--json").json
    own = carl("eval", "gate", "--require", "better", "--json")
    assert (own.code, own.json["gain"]) == (0, run["gate"]["gain"])

    fresh = carl("eval", "gate", "last", "--data", "test.jsonl", "--json")
    assert (fresh.code, fresh.json["verdict"], fresh.json["n"]) == (0, "better", 60)
    shutil.copy(f".carl/runs/{fresh.json['runs'][1]}/eval_candidate.jsonl", "baseline.jsonl")
    same = carl("eval", "gate", "baseline.jsonl", run["adapter_dir"], "--data=test.jsonl", "--json")
    assert (same.code, same.json["gain"]) == (0, 0)
    for baseline in ("baseline.jsonl", run["run_id"], fresh.json["runs"][1]):
        undone = carl("eval", "gate", baseline, tiny_model(), "--data", "test.jsonl", "--json")
        assert undone.code == 3 and "carl.eval.worse" in failing(undone)
        assert undone.json["worsened_rows"][0]["prompt"].startswith("sort this")
    assert "--system-prompt" in undone.json["notes"][-1]
    assert "--data" in carl("eval", "gate", "baseline.jsonl", tiny_model()).err

    # A gain that training's gate called hollow is told of, and is not `better`.
    edited(run, passed=False, reasons=["It is hollow."])
    assert "see the notes" in carl("eval", "gate", run["run_id"], "--json").json["headline"]
    assert carl("eval", "gate", run["run_id"], "--require", "better").code == 3


@pytest.mark.slow
def test_a_collapse_fails_even_when_the_score_rose(carl, project):
    rows = tiny.sorting_rows(260)
    tiny.write_rows(Path("train.jsonl"), [row | {"answer": "fruit"} for row in rows[:200]])
    project(training=LEARNS, data={"eval": "test.jsonl"})
    carl("train")
    done = carl("eval", "gate", "--json")
    assert (done.code, done.json["verdict"], failing(done)) == (3, "better", ["carl.eval.collapse"])


@pytest.mark.slow
def test_forgetting_fails_it(carl, project):
    project(training=LEARNS)
    first = carl("train", "--json").json
    turned = {"fruit": "animal", "animal": "colour", "colour": "fruit"}
    rows = [row | {"answer": turned[row["answer"]]} for row in tiny.sorting_rows(200)]
    tiny.write_rows(Path("train.jsonl"), rows)
    retain = {"retain": {"data": "test.jsonl"}}
    project(model={"start_adapter": first["adapter_dir"]}, training=LEARNS, eval=retain)
    carl("train")
    done = carl("eval", "gate", "--json")
    assert (done.code, done.json["verdict"], failing(done)) == (3, "better", ["carl.eval.retain"])


@pytest.mark.slow
def test_judges_never_gate_alone(carl, project, provider):
    provider.use("openai")
    provider.otherwise = judged.fair
    Path("own.py").write_text("def wrong(completion, answer):\n    return answer not in completion")
    models = [f"openai:{name}" for name in judged.MODELS]
    settings = {"scorer": "judge", "judge": {"models": models, "sentinel": "own.py:wrong"}}
    project(training=LEARNS, data={"eval": "test.jsonl"}, eval=settings | {"max_new_tokens": 2})
    run = carl("train", "--json")
    for words in ([], ["last", "--data", "test.jsonl"]):
        done = carl("eval", "gate", *words, "--json")
        assert (done.code, done.json["verdict"]) == (3, "better")
        assert failing(done) == ["carl.eval.sentinel"]
    bare = [{key: row[key] for key in ("id", "score")} for row in run.lines("eval_baseline.jsonl")]
    done = carl("eval", "gate", tiny.write_rows(Path("bare.jsonl"), bare), "last", "--json")
    assert done.code == 3 and "never gate alone" in done.json["reasons"][0]


@pytest.mark.slow
@pytest.mark.parametrize("missing", [1, 400])
def test_a_sentinel_with_no_score_fails_it(carl, provider, missing):
    provider.use("openai")
    provider.otherwise = judged.verdict("PASS")
    Path("own.py").write_text(
        f"def some(id, completion):\n    return 1 if id >= {missing} else None"
    )
    tiny.write_rows(Path("said.jsonl"), [judged.ROWS[0] | {"id": at} for at in range(400)])
    words = ["said.jsonl", *judged.flags(), "--sentinel", "own.py:some", "--output", "s.jsonl"]
    carl("eval", "score", *words)
    for demand in ("no-regression", "no-worse"):
        done = carl("eval", "gate", "s.jsonl", "s.jsonl", "--require", demand, "--json")
        assert (done.code, failing(done)) == (3, ["carl.eval.sentinel"])
        assert f"no score for {missing} of the 400" in done.json["reasons"][0]


@pytest.mark.slow
@pytest.mark.parametrize("scorer", ["loss", "log_loss", "bits_per_character"])
def test_a_copied_file_of_losses_keeps_its_direction(carl, project, tiny_model, scorer):
    project(training=LEARNS, data={"eval": "test.jsonl"}, eval={"scorer": scorer})
    folder = Path(carl("train", "--json").json["run_dir"])
    shutil.copy(folder / "eval_candidate.jsonl", "good.jsonl")
    shutil.copy(folder / "eval_baseline.jsonl", "bad.jsonl")
    assert failing(carl("eval", "gate", "good.jsonl", "bad.jsonl", "--json")) == ["carl.eval.worse"]
    assert carl("eval", "gate", "bad.jsonl", "good.jsonl").code == 0
    other = carl("eval", "gate", "good.jsonl", tiny_model(), "--data", "test.jsonl", "--json")
    assert other.code == 2 and "are losses" in other.error["message"]
