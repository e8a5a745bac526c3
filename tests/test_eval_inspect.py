"""`carl eval inspect`. Importing Inspect takes seconds, so whatever runs a task is slow."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from carl_core.errors import Refused
from tests import tiny
from tests.conftest import COMMAND

TASKS = str(Path(__file__).with_name("inspect_tasks.py"))
ROWS = "eval_candidate.jsonl"


@pytest.fixture
def inspect(carl, project, scratch, monkeypatch):
    monkeypatch.setenv("TASK_DATA", str(scratch))
    return lambda name, *words: carl("eval", "inspect", f"{TASKS}@{name}", *words, "--json")


@pytest.fixture
def trained(carl, project):
    project(
        data={"eval": "test.jsonl"},
        preprocessing={"system_prompt": "think"},
        training={"steps": 60, "learning_rate": 1e-2, "batch_size": 16},
        eval={"max_new_tokens": 4},
    )
    return carl("train", "--json")


def log_of(done, side="candidate"):
    from inspect_ai.log import read_eval_log

    file = Path(done.json["run_dir"], done.json["inspect"]["logs"][side])
    return read_eval_log(file, resolve_attachments=True)


def said(done, file=ROWS):
    return {row["prompt"]: row["completion"] for row in done.lines(file)}


@pytest.mark.parametrize(
    "words", [("--limit", "0"), ("--epochs", "0"), ("--temperature", "nan"), ("--task-arg", "x")]
)
def test_bad_usage(carl, words):
    done = carl("eval", "inspect", "task.py", *words)
    assert done.code == 2 and words[0] in done.err


@pytest.mark.parametrize("task", ["task.py", "task.py@one", "absent_package/task", "json/task"])
def test_an_agent_runs_no_task_unasked(agent, task):
    Path("task.py").write_text("open('ran', 'w')")
    Path("model").mkdir()
    with pytest.raises(Refused):
        agent().call("eval.inspect", task=task, model="./model")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_task_sees_what_our_own_evaluation_saw(carl, inspect, trained):
    done = inspect("sorting")
    for file in (ROWS, "eval_baseline.jsonl"):
        assert said(done, file) == said(trained, file)
    keys = ("n", "baseline", "candidate", "low", "high", "verdict")
    compared = carl("eval", "compare", done.json["run_id"], "--json").json
    for found in (done.json["gate"], compared):
        assert [found[key] for key in keys] == [trained.json["gate"][key] for key in keys]
    assert compared["verdict"] == "better" and "carl.eval.seen_before" not in done.warning_codes
    assert log_of(done).results.scores[0].metrics["accuracy"].value == done.json["mean"]
    assert (
        log_of(done, "baseline").results.scores[0].metrics["accuracy"].value == compared["baseline"]
    )
    batches = [each["data"].get("batch") for each in done.lines("events.jsonl")]
    assert max(filter(None, batches)) > 1
    assert "sorting/match" in carl("run", "show", "last").out
    assert "sorting" in carl("run", "list").out
    assert carl("eval", "gate", "--require", "better").code == 0

    again = inspect("sorting", "--task-arg", "shuffled=true", "--no-baseline")
    assert (again.json["gate"], again.json["test_set_uses"]) == (None, 2)
    paired = carl("eval", "compare", done.json["run_id"], again.json["run_id"], "--json").json
    assert (paired["n"], paired["improved"], paired["worsened"]) == (60, 0, 0)

    seen = inspect("sorting", "--task-arg", "file=train.jsonl", "--limit", 60)
    assert "60 of the 60 test rows were trained on" in json.dumps(seen.json["warnings"])
    assert carl("eval", "gate", "--require", "better").code == 3
    # To Inspect, both sets of samples are 1 to 60.
    mixed = carl("eval", "compare", done.json["run_id"], seen.json["run_id"], "--json")
    assert mixed.error["code"] == "carl.eval.unpaired"

    shown = carl("eval", "inspect", f"{TASKS}@sorting", "--scorer=shape.words", "--lower-is-better")
    assert "sorting/shape.words" in shown.out and "shape.is_one" in shown.out
    brief = carl("eval", "compare", "last", "--json").json
    assert brief["candidate"] < brief["baseline"] and brief["verdict"] == "better"


@pytest.mark.slow
def test_scores_become_numbers_or_none(inspect, tiny_model):
    def scored(values, *words):
        given = f"values={json.dumps(values)}"
        return inspect("told", tiny_model(), "--max-new-tokens=2", "--task-arg", given, *words)

    values = ["C", "I", "P", "N", True, "no", 0.25, "3", "raise", None, "splendid"]
    done = scored([[each] for each in values])
    rows = done.lines(ROWS)
    assert [row["score"] for row in rows] == [1, 0, 0.5, 0, 1, 0, 0.25, 3, None, None, None]
    assert "the scorer broke" in rows[8]["error"] and "splendid" in rows[10]["error"]
    assert (done.json["errors"], done.json["unparsed"], done.json["mean"]) == (3, 1, 5.75 / 8)

    tries = [["C", "I"], ["I", "I"], ["C", "raise"]]
    assert [row["score"] for row in scored(tries).lines(ROWS)] == [0.5, 0, None]
    best = scored(tries, "--task-arg", "reducer=max")
    assert [row["score"] for row in best.lines(ROWS)] == [1, 0, None]
    assert best.json["scorer"] == "told/as_told (max of 2)"
    assert "carl.inspect.same_epochs" in best.warning_codes
    assert scored([["raise"]]).error["code"] == "carl.eval.no_scores"


@pytest.mark.slow
def test_generation_settings(inspect, tiny_model):
    def run(*settings, limit=12):
        words = [f"--task-arg={each}" for each in ("max_tokens=8", "temperature=1", *settings)]
        return inspect("configured", tiny_model(), "--limit", limit, *words)

    first = run()
    assert max(len(row["pieces"]) for row in first.lines(ROWS)) == 8
    assert said(run("seed=1")) != said(first) != said(run("temperature=0"))
    assert said(run(limit=3)).items() <= said(first).items()

    whole = {each.input: each.output.completion for each in log_of(first).samples}
    stop = next(text.split()[1] for text in whole.values() if len(text.split()) > 4)
    cut = run(f"stop_seqs=[{json.dumps(stop)}]", "top_p=0.5", "num_choices=2", "logprobs=true")
    outputs = {each.input: each.output for each in log_of(cut).samples}
    assert {k: v.completion for k, v in outputs.items()} == {
        prompt: text.partition(stop)[0] for prompt, text in whole.items()
    }
    assert all(stop not in row["pieces"][:-1] for row in cut.lines(ROWS))
    assert any(
        each.choices[0].message.text != each.choices[1].message.text for each in outputs.values()
    )
    assert all(each.choices[0].logprobs.content[0].logprob < 0 for each in outputs.values())
    assert "settings: top_p." in json.dumps(cut.json["warnings"])


@pytest.mark.slow
def test_turns_and_graders(carl, inspect, trained):
    done = inspect("two_turns", "--max-new-tokens=4", "--limit=20")
    row = done.lines(ROWS)[0]
    assert [turn["role"] for turn in row["transcript"]] == ["assistant", "user", "assistant"]
    # The task took hold of its model when it was made, and still got each one in turn.
    seconds = [
        [each.output.completion for each in log_of(done, side).samples]
        for side in ("baseline", "candidate")
    ]
    assert seconds[0] != seconds[1]

    own = inspect("graded", "--max-new-tokens=4")
    assert own.json["gate"]["verdict"] == "better" and not own.json["gate"]["passed"]
    assert "carl.inspect.self_graded" in own.warning_codes
    fixed = inspect("graded", "--max-new-tokens=4", "--grader", trained.json["run_id"])
    assert fixed.json["gate"]["gain"] == 0 and "carl.inspect.self_graded" not in fixed.warning_codes
    assert "carl.inspect.model_graded" in fixed.warning_codes
    strict = carl("eval", "gate", "--require", "no-worse", "--margin", "0.5", "--json")
    assert strict.code == 3 and "never gates alone" in strict.json["reasons"][0]
    assert "carl.inspect.model_graded" not in done.warning_codes
    assert "carl.inspect.outside_model" not in fixed.warning_codes


@pytest.mark.slow
def test_a_tasks_own_provider_is_warned_of(inspect, tiny_model):
    words = [tiny_model(), "--max-new-tokens=2", "--limit=3", "--scorer=includes"]
    codes = inspect("graded_elsewhere", *words).warning_codes
    # Its grades aren't the ones that count here.
    assert "carl.inspect.outside_model" in codes and "carl.inspect.model_graded" not in codes


@pytest.mark.slow
def test_what_cannot_be_run(carl, inspect, tiny_model):
    Path("broken.py").write_text("def (")
    Path("none.py").write_text("x = 1")
    Path("raises.py").write_text("from inspect_ai import task\n@task\ndef a():\n    1 / 0\n")
    for task, cause in {
        "absent.py": "no file",
        "broken.py": "SyntaxError",
        "none.py": "@task",
        "raises.py": "raises.py, line 4",
        TASKS: "sorting, told",
        f"{TASKS}@sort": "no task 'sort'",
        "absent/task": "No installed package",
    }.items():
        done = carl("eval", "inspect", task, tiny_model())
        assert done.code == 2 and cause in done.err
    assert "fiel" in inspect("sorting", tiny_model(), "--task-arg=fiel=a").error["message"]
    assert "'match'?" in inspect("sorting", tiny_model(), "--scorer=mach").error["message"]
    assert carl("run", "list", "--json").json == []
    assert "shape.words" in inspect("sorting", tiny_model(), "--scorer=shape.x").error["hint"]
    assert inspect("with_tools", tiny_model()).error["code"] == "carl.inspect.no_tools"
    assert inspect("idle", tiny_model()).error["code"] == "carl.inspect.model_unused"
    assert {run["status"] for run in carl("run", "list", "--json").json} == {"failed"}

    rows = [{"prompt": "sort " * size, "answer": "fruit"} for size in (2, 600)]
    tiny.write_rows(Path("test.jsonl"), rows)
    short, long = inspect("sorting", tiny_model()).lines(ROWS)
    assert short["score"] is not None and long["score"] is None and "room for 512" in long["error"]


WATCHED = """
import sys
def watch(event, arguments):
    # urllib3 finds out whether there is IPv6 as it is imported.
    if event == "socket.bind" and arguments[1] == ("::1", 0):
        return
    if event in ("socket.bind", "socket.connect", "socket.getaddrinfo"):
        print("SOCKET", event, arguments, file=sys.stderr)
        raise OSError("no sockets")
sys.addaudithook(watch)
from carl.cli.entry import main
main()
"""


@pytest.mark.slow
def test_a_registry_task_runs_and_leaves_nothing_behind(inspect, tiny_model, tmp_path, scratch):
    site, home, secret = (
        tmp_path / "site-packages",
        tmp_path / "home",
        "sk-ant-api03-" + "a1B2" * 12,
    )
    (site / "shelf-1.dist-info").mkdir(parents=True), (site / "shelf").mkdir(), home.mkdir()
    (site / "shelf/__init__.py").write_text(Path(TASKS).read_text())
    (site / "shelf-1.dist-info/METADATA").write_text("Name: shelf\nVersion: 1\n")
    (site / "shelf-1.dist-info/entry_points.txt").write_text("[inspect_ai]\nshelf = shelf\n")
    Path(".env").write_text("STRAY=loaded\nINSPECT_LOG_DIR=elsewhere\n")
    before = set(scratch.iterdir())
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "XDG"))}
    words = ["eval", "inspect", "shelf/sorting", tiny_model(), f"--task-arg=note={secret}"]
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *words, "--limit=3", "--json"],
        env=kept | {"HOME": str(home), "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["n"], result["name"]) == (3, "shelf/sorting")
    assert "STRAY = None" in done.stderr and "SOCKET" not in done.stderr
    assert not list(home.rglob("*inspect*"))
    assert set(scratch.iterdir()) - before == {scratch / ".carl"}
    from inspect_ai.log import read_eval_log

    log = read_eval_log(Path(result["run_dir"], result["inspect"]["logs"]["candidate"]))
    stored = log.model_dump_json() + Path(result["run_dir"], "config.yaml").read_text()
    assert "note" in log.eval.task_args and secret not in stored


@pytest.mark.slow
def test_ctrl_c(carl, inspect, tiny_model):
    words = ["eval", "inspect", f"{TASKS}@idle", tiny_model(), "--task-arg=seconds=3600", "--json"]
    with subprocess.Popen([COMMAND, *words], stdout=-1, stderr=-1, text=True) as child:
        while not Path("begun").exists() and child.poll() is None:
            time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        out, err = child.communicate()
    assert (child.returncode, json.loads(out)["status"]) == (130, "interrupted")
    assert "Traceback" not in err
    assert list(Path(json.loads(out)["run_dir"]).glob("inspect/candidate/*.eval"))


@pytest.mark.slow
def test_a_second_ctrl_c_waits_for_no_sample(inspect, tiny_model):
    words = ["eval", "inspect", f"{TASKS}@stubborn", tiny_model(), "--json"]
    with subprocess.Popen([COMMAND, *words], stdout=-1, stderr=-1, text=True) as child:
        while not Path("begun").exists() and child.poll() is None:
            time.sleep(0.1)
        try:
            for _ in range(2):
                time.sleep(3)
                child.send_signal(signal.SIGINT)
            out, err = child.communicate(timeout=120)
        finally:
            child.kill()
    assert (child.returncode, json.loads(out)["status"]) == (130, "interrupted")
    assert "Traceback" not in err and "never awaited" not in err


@pytest.mark.slow
def test_a_real_model_calls_a_tool(inspect):
    done = inspect("with_tools", "ibm-granite/granite-4.0-350m", "--max-new-tokens=48")
    rows = done.lines(ROWS)
    assert [row["score"] for row in rows] == [1, 1]
    assert [turn["role"] for turn in rows[0]["transcript"]] == ["assistant", "tool", "assistant"]
