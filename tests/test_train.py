"""`carl train` on a tiny model, from the command line to the files on disk."""

import json
import math
import random
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from carl_core.hashing import hash_file
from tests import tiny

LEARNS = {"steps": 80, "learning_rate": 1e-2}
GRPO = {"method": "grpo", "steps": 3, "learning_rate": 1e-2, "max_new_tokens": 3}
UNGATED = {"gate": "none"}
LIKES_FRUIT = "def f(completions, **_): return [float('fruit' in c) for c in completions]"


def weights(finished):
    folder = Path(finished.json["adapter_dir"] or finished.json["model_dir"])
    return load_file(next(folder.glob("*.safetensors")))


def same_weights(a, b):
    first, second = weights(a), weights(b)
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def stored(finished, name):
    load = json.loads if name.endswith(".json") else yaml.safe_load
    return load((Path(finished.json["run_dir"]) / name).read_text())


def reward(folder, source=LIKES_FRUIT):
    (folder / "reward.py").write_text(source)
    return {"rewards": ["reward.py:f"]}


def answers(model, folder, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    said = []
    for row in rows:
        asked = [{"role": "user", "content": row["prompt"]}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        out = model.generate(**ids, max_new_tokens=6, do_sample=False, eos_token_id=tiny.END)
        said.append(tokenizer.decode(out[0, ids["input_ids"].shape[1] :], skip_special_tokens=True))
    return said


@pytest.mark.parametrize("lora", [{"rank": 8}, None], ids=["lora", "full"])
def test_sft_learns_passes_the_gate_and_loads_elsewhere(carl, project, tiny_model, lora):
    project(
        model={"lora": lora}, data={"eval": "test.jsonl"}, training=LEARNS, eval={"gate": "metric"}
    )
    run = carl("train", "--json")
    gate = run.json["gate"]
    assert (run.code, run.json["status"], run.json["warnings"]) == (0, "completed", [])
    assert (gate["passed"], gate["verdict"], gate["n"], gate["reasons"]) == (True, "better", 60, [])
    assert gate["baseline"] < 0.1 < 0.8 < gate["candidate"]
    assert 0.6 < gate["low"] < gate["gain"]

    scored = run.lines("eval_candidate.jsonl")
    assert fmean(row["score"] for row in scored) == gate["candidate"]
    folder = run.json["adapter_dir" if lora else "model_dir"]
    model = AutoModelForCausalLM.from_pretrained(tiny_model() if lora else folder)
    model = PeftModel.from_pretrained(model, folder) if lora else model
    assert answers(model, folder, tiny.sorting_rows(260)[200:]) == [r["completion"] for r in scored]


def test_a_run_folder_records_what_made_it(carl, project, scratch):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    run = carl("train", "--json", "--set", "training.seed=7", "--set", "training.batch_size=64")
    assert Path(run.json["run_dir"]).parent == scratch / ".carl" / "runs"

    config = stored(run, "config.yaml")
    assert (config["training"]["method"], config["training"]["epochs"]) == ("sft", 1)
    assert (config["eval"]["scorer"], config["preprocessing"]["max_length"]) == ("exact", 11)
    surface = stored(run, "training_surface_record.json")
    assert (surface["seeds"]["stages"], surface["git"]["commit"]) == ([7], head)
    assert surface["data"]["train"]["sha256"] == hash_file(scratch / "train.jsonl")
    assert [surface["data"][name]["rows"] for name in ("train", "test")] == [160, 40]
    assert surface["packages"]["torch"] == torch.__version__
    assert (surface["engine"]["cuda"], surface["engine"]["driver"]) == (torch.version.cuda, None)
    assert [(line["step"], line["stage"]) for line in run.history] == [
        (n, "sft") for n in (1, 2, 3)
    ]
    assert all(line["step_seconds"] > 0 and line["loss"] > 0 for line in run.history)
    assert run.lines("gradient_history.jsonl")[0]["modules"]["self_attn.q_proj"] > 0
    telemetry = stored(run, "telemetry.json")
    assert 0 < telemetry["tokens_computed"] < telemetry["tokens_without_sharing"] == 1600

    again = carl("train", "--json", "--config", Path(run.json["run_dir"]) / "config.yaml")
    assert same_weights(run, again)
    assert stored(again, "config.yaml") == config
    assert again.json["gate"]["test_set_uses"] == 2
    assert not same_weights(run, carl("train", "--json", "--set", "training.batch_size=64"))


@pytest.mark.parametrize(("gate", "code"), [("metric", 3), (None, 0)])
def test_a_run_that_learned_nothing_does_not_pass(carl, project, gate, code):
    project(training={"steps": 2, "learning_rate": 0}, eval={"gate": gate})
    run = carl("train", "--json")
    assert (run.code, run.json["gate"]["passed"], run.json["gate"]["gain"]) == (code, False, 0)
    assert run.json["status"] == ("gate_failed" if code else "completed")
    assert Path(run.json["adapter_dir"]).is_dir()


def test_a_run_on_random_labels_does_not_pass(carl, project, scratch):
    rng = random.Random(0)
    rows = [row | {"answer": rng.choice(list(tiny.KINDS))} for row in tiny.sorting_rows(400)]
    tiny.write_rows(scratch / "train.jsonl", rows)
    project(training=LEARNS, eval={"gate": "metric"})
    run = carl("train", "--json")
    assert (run.code, run.json["gate"]["verdict"]) == (3, "better")
    assert "commonest answer" in run.json["gate"]["reasons"][0]


def test_the_starting_model_gets_room_to_answer_and_cut_replies_are_reported(carl, project):
    project(training=LEARNS | {"max_new_tokens": 4}, eval={"scorer": "contains"})
    assert carl("train", "--json", "--dry-run").json["config"]["eval"]["max_new_tokens"] == 256
    run = carl("train", "--json", "--set", "eval.max_new_tokens=1")
    assert run.warning_codes == ["carl.eval.cut_off", "carl.eval.never_stops"]


def test_a_dry_run_shows_defaults_and_cautions_and_leaves_no_run(carl, project, scratch):
    rows = [row | {"system": "Windows"} for row in tiny.sorting_rows(20)]
    tiny.write_rows(scratch / "train.jsonl", rows)
    project(preprocessing={"system_prompt": "sort"}, training={"warmup": 50, "kl": 0.1})
    run = carl("train", "--json", "--dry-run")
    assert run.warning_codes == [
        "carl.eval.few_rows",
        "carl.config.long_warmup",
        "carl.config.unused",
    ]
    assert run.json["data"]["train"]["columns"] == {"prompt": "prompt", "answer": "answer"}
    assert "Columns: prompt=prompt, answer=answer" in carl("train", "--dry-run").out
    project(training={"method": "grpo"} | reward(scratch))
    assert carl("train", "--json", "--dry-run").json["config"]["training"]["max_new_tokens"] == 256
    assert carl("run", "list", "--json").json == []


def test_going_on_from_an_adapter_and_making_it_worse_fails(carl, project, scratch):
    project(data={"eval": "test.jsonl"}, training=LEARNS)
    good = carl("train", "--json")
    wrong = dict(zip(tiny.KINDS, ["colour", "fruit", "animal"], strict=True))
    rows = [row | {"answer": wrong[row["answer"]]} for row in tiny.sorting_rows(260)[:200]]
    tiny.write_rows(scratch / "train.jsonl", rows)
    bad = carl("train", "--json", "--set", f"model.start_adapter={good.json['adapter_dir']}")
    assert (bad.code, bad.json["gate"]["verdict"]) == (3, "worse")
    assert bad.json["gate"]["baseline"] == good.json["gate"]["candidate"]


def test_an_adapter_for_another_model_is_an_error(carl, project, tiny_model):
    project(training={"steps": 1}, eval=UNGATED)
    adapter = carl("train", "--json").json["adapter_dir"]
    run = carl(
        "train", "--json", "--model", tiny_model("lfm2"), "--set", f"model.start_adapter={adapter}"
    )
    assert (run.code, run.error["code"]) == (2, "carl.adapter.mismatch")


def test_an_adapter_for_other_weights_of_the_same_shape_is_an_error(carl, project, tmp_path):
    project(training={"steps": 1}, eval=UNGATED)
    run = carl("train", "--json").json
    moved = shutil.copytree(run["model"], tmp_path / "moved")
    other = tiny.save_model(tmp_path / "other", initializer_range=0.1)

    def going_on(base):
        adapter = f"model.start_adapter={run['adapter_dir']}"
        return carl("train", "--json", "--model", base, "--set", adapter)

    assert going_on(moved).code == 0
    assert "other weights" in going_on(other).error["message"]
    # An adapter from elsewhere has only its base's name to go by.
    Path(run["adapter_dir"], "base_fingerprint.json").unlink()
    assert going_on(run["model"]).code == 0
    assert going_on(other).error["code"] == "carl.adapter.mismatch"


def test_a_dry_run_takes_real_steps_and_shows_the_resolved_config(carl, project, scratch):
    project(training={"method": "cascade", "steps": 7, "max_new_tokens": 3})
    estimate = carl("train", "--dry-run", "--json").json["estimate"]
    assert [(stage["method"], stage["steps"]) for stage in estimate["stages"]] == [
        *(("sft", 7), ("grpo", 7))
    ]
    assert estimate["train_seconds"] == pytest.approx(
        sum(7 * stage["step_seconds"] for stage in estimate["stages"])
    )
    assert estimate["seconds"] > estimate["train_seconds"] > 0
    assert estimate["peak_memory_bytes"] > 1e8

    shown = carl("train", "--dry-run", "--set", "model.lora=null").out
    assert "Time: about" in shown
    (scratch / "again.yaml").write_text(shown.partition("\nModel: ")[0])
    quick = ("train", "--dry-run", "--no-estimate", "--json")
    again = carl(*quick, "--config", "again.yaml").json
    assert again["config"] == carl(*quick, "--set", "model.lora=null").json["config"]
    assert "no layer 'nope'" in carl("train", "--set", "model.lora.targets=nope").err
    assert not (scratch / ".carl").exists()


def test_four_bit_lora_learns_and_its_run_is_used_in_four_bits(carl, project, tmp_path):
    base = tiny.save_model(tmp_path / "m", hidden_size=64, intermediate_size=128)
    project(model={"base": base, "quantize": "4bit"}, training=LEARNS | {"steps": 40})
    run = carl("train", "--json")
    assert run.json["gate"]["verdict"] == "better"
    again = carl("eval", "run", "last", "--json").lines("eval_candidate.jsonl")
    phis = [[line["phi"] for line in lines] for lines in (again, run.lines("eval_candidate.jsonl"))]
    assert phis[0] == pytest.approx(phis[1], abs=1e-4)
    assert "4-bit" in carl("train", "--json", "--set", "model.lora=null").error["message"]


def test_an_edited_file_is_read_afresh_and_runs_in_one_second_get_two_folders(
    carl, project, scratch, monkeypatch
):
    project(training={"steps": 1}, eval=UNGATED)
    monkeypatch.setattr("carl.runtime.runs.now", lambda: "2030-01-01T00:00:00+00:00")
    first = carl("train", "--json")
    tiny.write_rows(scratch / "train.jsonl", tiny.sorting_rows(30, seed=1))
    second = carl("train", "--json")
    records = [stored(run, "training_surface_record.json") for run in (first, second)]
    assert [record["data"]["train"]["rows"] for record in records] == [200, 30]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_grpo_raises_the_reward(carl, project, scratch, tiny_model, architecture):
    project(
        model={"base": tiny_model(architecture)},
        training=GRPO | reward(scratch) | {"steps": 25},
        eval=UNGATED,
    )
    run = carl("train", "--json")
    rewards = [line["reward"] for line in run.history]
    assert fmean(rewards[:3]) < 0.4 < 0.7 < fmean(rewards[-3:])
    assert all(0 < line["phi"] < 1 and line.get("sampler_gap", 0) < 1e-4 for line in run.history)
    assert ("carl.engine.plain_path" in run.warning_codes) == (architecture == "lfm2")
    assert "reward" in run.err
    assert "phi" in run.err


def test_in_a_cascade_kl_is_measured_from_the_sft_policy(carl, project):
    stages = [
        {"method": "sft", "steps": 20},
        {"method": "grpo", "steps": 3, "kl": 0.1, "temperature": 0.5},
    ]
    project(training={"stages": stages, "learning_rate": 1e-2}, eval=UNGATED)
    history = carl("train", "--json").history
    assert [line["stage"] for line in history] == ["sft"] * 20 + ["grpo"] * 3
    assert history[20]["kl"] == pytest.approx(0, abs=1e-8)
    assert history[22]["kl"] > 1e-4
    assert history[20]["sampler_gap"] < 1e-4


def test_reusing_samples_turns_clipping_on(carl, project, scratch):
    project(
        training=GRPO | reward(scratch) | {"iterations": 3, "scale_rewards": True}, eval=UNGATED
    )
    assert max(line.get("clipped", 0) for line in carl("train", "--json").history) > 0


@pytest.mark.parametrize("starts", ["on_reward", "on_crystallization"])
@pytest.mark.parametrize("kind", ["static", "phase_adaptive"])
def test_coherence_is_a_small_term_that_ramps_in(carl, project, scratch, kind, starts):
    tied = reward(scratch, "def f(completions): return [0.5] * len(completions)")
    coherence = {"kind": kind, "starts": starts, "ramp_steps": 2}
    training = GRPO | tied | {"steps": 8, "coherence": coherence, "scale_rewards": True}
    project(training=training, eval=UNGATED)
    run = carl("train", "--json")
    first = next(at for at, line in enumerate(run.history) if line["ramp"])
    assert first == (5 if starts == "on_reward" else 1)
    assert [line["ramp"] for line in run.history[first : first + 3]] == [0.5, 1, 1]
    assert all(line["grad_norm"] == 0 for line in run.history[:first])
    assert all(0 < line["grad_norm"] < 0.05 for line in run.history[first:])
    assert {line["reward"] for line in run.history} == {0.5}
    assert sum(stored(run, "telemetry.json")["phase_steps"].values()) == 8


@pytest.mark.parametrize(("gate", "code"), [(None, 3), ("none", 1)])
def test_a_run_that_stays_in_the_coherence_trap_stops(carl, project, scratch, gate, code):
    rows = tiny.sorting_rows(200)
    tiny.write_rows(scratch / "fruit.jsonl", [row | {"answer": "fruit"} for row in rows])
    project(model={"lora": None}, data={"train": "fruit.jsonl"}, training=LEARNS, eval=UNGATED)
    one_track = carl("train", "--json").json["model_dir"]
    project(model={"base": one_track}, training=GRPO | {"steps": 200}, eval={"gate": gate})
    run = carl("train", "--json")
    (warning,) = [w for w in run.json["warnings"] if w["code"] == "carl.train.coherence_trap"]
    assert "learning_rate" in warning["message"]
    assert run.code == code
    assert len(run.history) < 40


def test_a_solved_task_is_not_a_trap(carl, project):
    stages = [
        {"method": "sft", **LEARNS, "steps": 120},
        GRPO | {"steps": 20, "learning_rate": 1e-5},
    ]
    project(model={"lora": None}, training={"stages": stages})
    run = carl("train", "--json")
    assert (run.code, len(run.history), run.warning_codes) == (0, 140, ["carl.train.tied_groups"])


def test_early_stopping_and_the_best_checkpoint(carl, project, scratch):
    """The dev rows contradict the training rows, so their loss falls and then rises."""
    rows = tiny.sorting_rows(300)[260:]
    tiny.write_rows(scratch / "dev.jsonl", [row | {"answer": "colour"} for row in rows])
    controls = {"eval_every": 2, "keep_best": True, "early_stopping": 3}
    project(
        data={"dev": "dev.jsonl"}, training=LEARNS | controls, eval={"scorer": "loss", **UNGATED}
    )
    run = carl("train", "--json")
    best = min(run.lines("validation_history.jsonl"), key=lambda line: line["score"])["step"]
    assert 0 < best == len(run.history) - 6
    assert run.json["stages"][0]["stopped_by"] == "early_stopping"
    project(training=LEARNS | {"steps": best}, eval=UNGATED)
    assert same_weights(run, carl("train", "--json"))


def test_validation_never_sees_test_rows(carl, project):
    project(training={"steps": 1, "eval_every": 1})
    data = carl("train", "--json", "--dry-run").json["data"]
    assert [data[name]["rows"] for name in ("train", "dev", "test")] == [144, 16, 40]


def test_documents_are_judged_by_their_loss(carl, project, scratch):
    tiny.write_rows(
        scratch / "train.jsonl", [{"text": r["prompt"]} for r in tiny.sorting_rows(100)]
    )
    project(training=LEARNS)
    gate = carl("train", "--json").json["gate"]
    assert (gate["scorer"], gate["verdict"]) == ("loss", "better")
    assert gate["gain"] == pytest.approx(gate["baseline"] - gate["candidate"])
    assert gate["candidate"] < math.log(len(tiny.VOCABULARY))


def test_eval_rows_that_were_trained_on_are_kept_out_of_the_gate(carl, project, scratch):
    rows = tiny.sorting_rows(260)
    leaked = [row | {"prompt": row["prompt"].upper() + " "} for row in rows[:7]]
    tiny.write_rows(scratch / "test.jsonl", leaked + rows[200:205])
    project(data={"eval": "test.jsonl"}, training={"steps": 1})
    run = carl("train", "--json")
    assert run.json["gate"]["n"] == 5
    assert "7 for a prompt that is also in the training data" in run.json["warnings"][0]["message"]


def test_overlong_rows_are_dropped_or_cut_and_nothing_left_is_an_error(carl, project):
    project(preprocessing={"max_length": 10}, training={"steps": 1}, eval=UNGATED)
    run = carl("train", "--json")
    assert (run.code, run.error["code"]) == (2, "carl.data.too_few_rows")
    assert "200 for being over 10 tokens" in run.error["message"]
    assert carl("run", "list", "--json").json == []
    cut = carl("train", "--json", "--set", "preprocessing.overlong=truncate")
    assert cut.history[0]["trained_tokens"] == 8


@pytest.mark.parametrize(
    ("source", "code", "says"),
    [
        ("def f(completions):\n  return [1 / 0]", "carl.train.reward_failed", "reward.py, line 2"),
        (
            "def f(completions): return [None] * len(completions)",
            "carl.train.rewards_missing",
            "None",
        ),
    ],
)
def test_a_failed_run_exits_1_and_says_why(carl, project, scratch, source, code, says):
    project(training=GRPO | reward(scratch, source), eval=UNGATED)
    run = carl("train", "--json")
    assert (run.code, run.error["code"]) == (1, code)
    assert says in run.error["message"]
    shown = carl("run", "show", run.json["run_id"], "--json").json
    assert (shown["status"], shown["failure"]) == ("failed", run.error)


def test_divergence_is_a_failure_and_not_a_result(carl, project):
    project(model={"lora": None}, training={"steps": 30, "learning_rate": 1e30}, eval=UNGATED)
    run = carl("train", "--json")
    assert (run.code, run.error["code"]) == (1, "carl.train.diverged")


def test_a_scorer_that_fails_on_some_rows_blocks_the_gate(carl, project, scratch):
    reward(scratch, "def f(completions, answer): return [1 / (a != 'fruit') for a in answer]")
    project(
        data={"eval": "test.jsonl"},
        training={"steps": 1},
        eval={"scorer": "reward.py:f", "gate": "metric"},
    )
    run = carl("train", "--json")
    fruit = sum(row["answer"] == "fruit" for row in tiny.sorting_rows(260)[200:])
    assert (run.code, run.json["gate"]["n"], run.json["gate"]["after"]["errors"]) == (
        3,
        60 - fruit,
        fruit,
    )
    assert "ZeroDivisionError" in " ".join(run.json["gate"]["reasons"])


FAILS_AT_STEP_9 = """
import os
def f(completions, trainer_state):
    if trainer_state.global_step == 8 and os.environ.get("BREAK"):
        raise RuntimeError("the judge is down")
    return [len(set(c.split())) for c in completions]
"""


@pytest.mark.parametrize("lora", [{"dropout": 0.2}, None], ids=["lora", "full"])
def test_a_failed_run_resumes_exactly_but_not_on_changed_data(
    carl, project, scratch, monkeypatch, lora
):
    coherence = {"kind": "phase_adaptive", "starts": "on_crystallization"}
    grpo = GRPO | {
        "steps": 8,
        "kl": 0.1,
        "coherence": coherence,
        "eval_every": 2,
        "keep_best": True,
    }
    stages = [{"method": "sft", "steps": 4}, grpo | reward(scratch, FAILS_AT_STEP_9)]
    project(model={"lora": lora}, training={"stages": stages, "schedule": "cosine", "warmup": 2})
    unbroken = carl("train", "--json")
    monkeypatch.setenv("BREAK", "1")
    assert len(carl("train", "--json").history) == 8
    monkeypatch.delenv("BREAK")

    original = (scratch / "train.jsonl").read_text()
    (scratch / "train.jsonl").write_text(original.replace("fruit", "animal", 1))
    assert carl("train", "--resume", "last", "--json").error["code"] == "carl.data.changed"
    (scratch / "train.jsonl").write_text(original)
    assert carl("train", "--resume", "last", "--set", "training.steps=1").code == 2

    resumed = carl("train", "--resume", "last", "--json")
    assert same_weights(unbroken, resumed)
    for name in ("gradient_history.jsonl", "validation_history.jsonl", "eval_candidate.jsonl"):
        assert resumed.lines(name) == unbroken.lines(name)
    assert carl("train", "--resume", "last", "--json").error["code"] == "carl.run.finished"


SPOILED_BY_CTRL_C = """
import os, signal
def f(completions, trainer_state):
    if trainer_state.global_step == 2 and os.environ.get("BREAK"):
        signal.raise_signal(signal.SIGINT)
        return [0] * len(completions)
    return [len(set(c.split())) for c in completions]
"""


def test_rewards_given_during_ctrl_c_are_not_learned_from(carl, project, scratch, monkeypatch):
    project(training=GRPO | reward(scratch, SPOILED_BY_CTRL_C), eval=UNGATED)
    unbroken = carl("train", "--json")
    monkeypatch.setenv("BREAK", "1")
    assert carl("train", "--json").code == 130
    monkeypatch.delenv("BREAK")
    assert same_weights(unbroken, carl("train", "--resume", "last", "--json"))
