"""Training that runs out of memory shrinks its token budget and goes on."""

import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from carl.engine import losses, teaming
from carl.engine.learner import Learner
from carl.engine.policy import Policy
from carl.engine.types import Lora, ModelSpec
from carl.runtime.operation import Context
from carl.train.trainer import Trainer
from carl_core.errors import CarlError, Interrupted
from tests import tiny
from tests.test_engine import batch

slow = pytest.mark.slow
SHRUNK = "carl.train.budget_shrunk"
FULL = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes."


def short_of_memory(monkeypatch, part, fits):
    """Past `fits`, that part fails with some of its work done: half a gradient, or a token."""
    caller = {"backward": "_backward_pieces", "scoring": "_gather", "sampling": "after_each_token"}
    real = Policy._check

    def between_pieces(self):
        if self.path.token_budget > fits and sys._getframe(1).f_code.co_name == caller[part]:
            raise RuntimeError(FULL)
        real(self)

    monkeypatch.setattr(Policy, "_check", between_pieces)


def engine_of(run):
    record = Path(run["run_dir"], "training_surface_record.json")
    return json.loads(record.read_text())["engine"]


def weights_of(run):
    return load_file(Path(run["adapter_dir"], "adapter_model.safetensors"))


def pairs_file(folder):
    rows = [
        {"prompt": row["prompt"], "chosen": row["answer"], "rejected": "think"}
        for row in tiny.sorting_rows(40)
    ]
    return str(tiny.write_rows(folder / "pairs.jsonl", rows))


GRPO = {"method": "grpo", "max_new_tokens": 3, "batch_size": 6, "group_size": 8, "kl": 0.05}
GRPO |= {"rewards": ["contains"], "temperature": 2}


@pytest.mark.parametrize(
    ("part", "training"),
    [
        ("backward", {"method": "sft"}),
        pytest.param("sampling", GRPO, marks=slow),
        pytest.param("backward", GRPO, marks=slow),
        pytest.param("backward", {"method": "dpo"}, marks=slow),
        pytest.param("scoring", {"method": "dpo"}, marks=slow),
    ],
)
def test_the_run_is_the_one_that_the_smaller_budget_gives(
    carl, project, scratch, monkeypatch, part, training
):
    data = {"train": pairs_file(scratch)} if training["method"] == "dpo" else {}
    project(
        model={"lora": {"rank": 4, "dropout": 0.3}},
        data=data,
        eval={"scorer": "preference" if data else "exact", "max_new_tokens": 2},
        training={"steps": 2, "batch_size": 16, "learning_rate": 0.01} | training,
    )
    wanted = carl("train", "--set", "training.token_budget=32", "--json")
    short_of_memory(monkeypatch, part, 32)
    found = carl("train", "--set", "training.token_budget=128", "--json")
    assert found.code == 0, found.out
    (warning,) = (each for each in found.json["warnings"] if each["code"] == SHRUNK)
    assert "from 128 to 32" in warning["message"] and SHRUNK not in wanted.warning_codes
    assert engine_of(found.json) == engine_of(wanted.json) | {"shrunk_from": 128}
    for ours, theirs in zip(found.history, wanted.history, strict=True):
        for key in ("loss", "grad_norm", "reward", "margin", "trained_tokens"):
            assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-5, abs=1e-7)
        assert ours["grad_norm"] > 1e-3
        # In the others, the first step has passes that were made before the one that failed.
        if ours["step"] > 1 or ours["stage"] == "sft" or part == "sampling":
            assert ours["tokens_computed"] == theirs["tokens_computed"]
    # Once shrunk, GRPO keeps no products, so it rounds otherwise. This is 1% of one update.
    within = 1e-4 if training["method"] == "grpo" else 1e-5
    torch.testing.assert_close(weights_of(found.json), weights_of(wanted.json), rtol=0, atol=within)


def interrupt_after(monkeypatch, steps):
    real = Trainer._take_step

    def take_step(self, *given):
        if self.progress.step == steps:
            raise Interrupted
        real(self, *given)

    monkeypatch.setattr(Trainer, "_take_step", take_step)


@slow
@pytest.mark.parametrize(
    ("configured", "on_resume", "wanted"),
    [
        (256, (), 64),
        (None, (), 64),
        (256, ("--set", "training.token_budget=512"), 512),
    ],
)
def test_a_resume_keeps_the_smaller_budget_unless_given_another(
    carl, project, configured, on_resume, wanted
):
    project(training={"steps": 2, "token_budget": configured})
    with pytest.MonkeyPatch.context() as patch:
        short_of_memory(patch, "backward", 64)
        interrupt_after(patch, 1)
        assert carl("train", "--json").code == 130
    resumed = carl("train", "--resume", "last", *on_resume, "--json")
    assert resumed.json["status"] == "completed" and SHRUNK in resumed.warning_codes
    assert engine_of(resumed.json)["token_budget"] == wanted
    assert ("carl.run.drift" in resumed.warning_codes) == bool(on_resume)


@slow
def test_held_out_scoring_shrinks_too(carl, project, monkeypatch):
    project(data={"eval": "test.jsonl"}, training={"steps": 1}, eval={"scorer": "loss"})
    wanted = carl("train", "--json").json["gate"]
    short_of_memory(monkeypatch, "scoring", 100)
    found = carl("train", "--json")
    assert "at the start, so the token budget went from 1,024 to 64" in found.out
    for key in ("baseline", "candidate"):
        assert found.json["gate"][key] == pytest.approx(wanted[key], rel=1e-4)


@slow
def test_a_row_that_cannot_fit_is_an_error_and_the_budget_stays(carl, project):
    project(training={"steps": 1, "token_budget": 32})
    with pytest.MonkeyPatch.context() as patch:
        short_of_memory(patch, "backward", 0)
        failed = carl("train", "--json")
    assert (failed.code, failed.error["code"]) == (1, "carl.train.out_of_memory")
    assert "one row at a time" in failed.error["message"]
    assert "gradient_checkpointing" in failed.error["hint"]
    resumed = carl("train", "--resume", "last", "--json")
    assert engine_of(resumed.json)["token_budget"] == 32 and SHRUNK not in resumed.warning_codes


def make_policy(model, budget):
    spec = ModelSpec(model, lora=Lora(4, 8, 0.3), device="cpu")
    return partial(Policy, spec, (), 512, token_budget=budget)


def test_only_a_lack_of_memory_in_the_first_of_a_steps_gradient_is_tried_again(
    tiny_model, monkeypatch
):
    policy, told = make_policy(tiny_model(), 64)(), []
    policy.on_shrinking = told.append
    with pytest.raises(ZeroDivisionError):
        policy.spread(lambda policy, items: 1 / 0, [0], [[0]])
    losses.sft(policy, batch())
    short_of_memory(monkeypatch, "backward", 32)
    with pytest.raises(CarlError, match="Out of memory"):
        losses.sft(policy, batch())
    assert (told, policy.path.token_budget) == ([], 64)


def sft_short_in_the_second(policy, examples):
    """As `losses.sft`. The first process has finished its share when the second fails."""
    found = losses._sft(policy, examples, 100)
    if policy.team.rank and policy.path.token_budget > 32:
        raise MemoryError
    return found


def fsdp_short_in_the_second(policy, examples):
    if policy.team.rank:
        raise CarlError("carl.train.out_of_memory", "Out of memory on cpu.", "Use less.")
    return losses._sft(policy, examples, 100)


@slow
def test_when_one_process_runs_out_all_start_again(tiny_model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    found, told = {}, []
    for budget in (32, 128):
        with teaming.started_here(["cpu"] * 2, 1, Context(), lambda: None) as team:
            policy = team.build(make_policy(tiny_model(), budget))
            policy.on_shrinking, learner = told.append, Learner(policy)
            with learner.dropout(5):
                parts = policy.spread(sft_short_in_the_second, batch(), policy.shares(batch()))
            norm = learner.step(0.1, None, 0)["grad_norm"]
            found[budget] = [*(each["loss"] for each in parts), norm, policy.path.tokens_computed]
    assert told == [128] and found[128] == pytest.approx(found[32], rel=1e-6)


@slow
def test_under_fsdp_the_run_ends_and_resumes_with_half_the_budget(carl, project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    training = {"steps": 2, "token_budget": 128, "processes": 2, "strategy": "fsdp"}
    project(training=training)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            losses,
            "sft",
            lambda policy, rows: policy.spread(fsdp_short_in_the_second, rows, policy.shares(rows)),
        )
        failed = carl("train", "--json")
    assert failed.error["code"] == "carl.train.out_of_memory"
    assert "resuming uses less" in failed.error["hint"] and SHRUNK in failed.warning_codes
    resumed = carl("train", "--resume", "last", "--json")
    assert resumed.json["status"] == "completed"
    assert engine_of(resumed.json)["token_budget"] == 64


CONFINED = """
import resource, sys, psutil
from carl.cli.entry import main
from carl.train.trainer import Trainer

room, prepare = int(sys.argv.pop(1)) << 20, Trainer.__init__

def confined(self, job):
    prepare(self, job)
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

Trainer.__init__ = confined
main()
"""


def train_within(megabytes):
    """With so much address space beyond what the loaded model takes, so that malloc fails."""
    command = [sys.executable, "-c", CONFINED, str(megabytes), "train", "--json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a process to RLIMIT_AS.")
def test_a_real_allocation_failure(carl, project, scratch):
    draw = random.Random(0)
    rows = [
        {"prompt": " ".join(draw.choices(tiny.WORDS, k=200)), "answer": "fruit"} for _ in range(32)
    ]
    tiny.write_rows(scratch / "train.jsonl", rows)
    training = {"steps": 2, "batch_size": 32, "token_budget": 8192, "learning_rate": 0.001}
    project(
        model={"base": tiny.save_model(scratch / "wide", intermediate_size=8192)}, training=training
    )
    wanted, found = carl("train", "--json").json, train_within(600)
    assert found["status"] == "completed", found
    assert SHRUNK in [each["code"] for each in found["warnings"]]
    assert 256 <= engine_of(found)["token_budget"] < 8192
    torch.testing.assert_close(weights_of(found), weights_of(wanted), rtol=0, atol=1e-4)

    tiny.save_model(scratch / "wider", intermediate_size=1 << 18)
    project(model={"base": str(scratch / "wider"), "lora": {"rank": 1}}, training=training)
    assert "one row at a time" in train_within(300)["error"]["message"]
