"""`import carl`."""

import inspect
import math
import pickle
import pydoc
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import carl
from carl_core.comparison import compare

BEFORE, AFTER = [0] * 15 + [1] * 5, [1] * 19 + [0]


def test_train_evaluate_compare_and_measure(project, scratch):
    settings = {
        "training": {"steps": 2, "learning_rate": 1e-3},
        "data.eval": scratch / "test.jsonl",
    }
    settings["preprocessing.system_prompt"] = 'sort: "this"\n[ü]'
    events = []
    run = carl.train(settings=settings, columns={"prompt": "prompt"}, on_event=events.append)
    assert (run["status"], run["step"], run["gate"]["n"]) == ("completed", 2, 60)
    assert [each.data["step"] for each in events if each.kind == "step"] == [1, 2]
    told = Path(run["run_dir"], "training_surface_record.json").read_text()
    assert r"sort: \"this\"\n[\u00fc]" in told

    before, after = carl.evaluate(run, before=True), carl.evaluate(run)
    assert (before["mean"], after["mean"]) == (run["gate"]["baseline"], run["gate"]["candidate"])
    for found in (carl.compare(before, after), carl.compare(run)):
        assert (found["gain"], found["low"]) == (run["gate"]["gain"], run["gate"]["low"])

    sure = carl.measure_coherence(run, "sort this old plum", max_new_tokens=6)
    plain = carl.call("infer", model="last", prompt="sort this old plum", max_new_tokens=6)
    assert sure["phi"] == pytest.approx(plain["phi"])
    assert sure["discontinuity"] == pytest.approx(plain["discontinuity"])
    parts = 0.5 * sure["multiscale"] + 0.3 * sure["cloud"] + 0.2 * sure["discontinuity"]
    assert sure["composite"] == pytest.approx(parts)
    actions = {step["action"] for step in carl.call("trace.list", limit=100)}
    assert actions >= {"train", "eval.run", "eval.compare", "infer"}


def test_scores_are_compared_in_any_usual_form():
    wanted = compare(BEFORE, AFTER)
    backwards = dict(reversed([*enumerate(AFTER)]))
    for sides in [
        (BEFORE, AFTER),
        (np.array(BEFORE, bool), np.array(AFTER, np.float32)),
        (iter(BEFORE), backwards),
    ]:
        found = carl.compare(*sides)
        assert (found["low"], found["high"], found["verdict"]) == (
            wanted.low,
            wanted.high,
            "better",
        )
    assert carl.compare(BEFORE, AFTER, lower_is_better=True)["verdict"] == "worse"
    assert carl.compare(BEFORE * 500, [math.nan, *(AFTER * 500)[1:]], common=True)["left_out"] == 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: carl.compare(BEFORE, AFTER[1:]), "don't have a score in both"),
        (lambda: carl.compare(BEFORE), "Bare scores"),
        (lambda: carl.compare([], []), "no scores"),
        (lambda: carl.compare(0.5, 0.7), "can't be a float"),
        (lambda: carl.compare({0, 1}, [1, 0]), "can't be a set"),
        (lambda: carl.compare(BEFORE, AFTER, on_event=True), "must be a function"),
        (lambda: carl.compare(["yes"], ["no"]), "Row 0 of the baseline is a str"),
        (lambda: carl.compare({1: 0, "1": 1}, [1]), "twice"),
        (lambda: carl.compare("[1,]", "[1]"), "aren't JSON"),
        (lambda: carl.train(settings={"training.rewards": [len]}), "can't be a builtin_function"),
        (lambda: carl.train(columns={"prompt": "a, b"}), "comma"),
        (lambda: carl.train(steps=3), "takes no argument 'steps'"),
        (lambda: carl.evaluate({"run_id": None}), "names no run"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(carl.CarlError, match=re.escape(words)):
        mistake()


def test_an_agents_program_is_held_by_the_gate(project, agent, monkeypatch):
    monkeypatch.setenv("CARL_IDENTITY", agent().token)
    assert carl.compare(BEFORE, AFTER)["verdict"] == "better"
    with pytest.raises(carl.CarlError, match=r"needs approval .* to train"):
        carl.train()


def test_train_is_a_function_before_and_after_its_package_is_imported():
    code = (
        "import sys, carl; first = carl.train; assert not {'torch', 'pydantic'} & {*sys.modules}\n"
        "from carl import train; import carl.train.schema\n"
        "assert first is train is carl.train and callable(train) and carl.train.schema.Config"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_is_described_and_pickled_as_a_function_is():
    assert [*inspect.signature(carl.train).parameters][:2] == ["config", "model"]
    assert "Ctrl-C saves the run" in pydoc.render_doc(carl.train)
    assert pickle.loads(pickle.dumps(partial(carl.train, model="m"))).func is carl.train


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_ends_the_program(project):
    def interrupt(event):
        if event.kind == "step" and event.data["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="carl train --resume"):
            carl.train(settings={"training.steps": 4}, on_event=interrupt)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    events = []
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(carl.train, resume="last", on_event=events.append).result()
    assert run["status"] == "completed"
    assert [each.data["step"] for each in events if each.kind == "step"] == [3, 4]


@pytest.mark.slow
def test_the_manuals_example_runs(scratch, tiny_model):
    page = (Path(__file__).parent.parent / "docs" / "python.md").read_text()
    carl.call("demo", copy_to=str(scratch))
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model()), {})
    assert len(carl.call("run.list")) >= 2
