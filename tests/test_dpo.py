"""DPO through the command, and against TRL."""

import math

import pytest
import torch

from carl.evals.evaluate import Result
from carl.evals.gate import Rules, judge
from tests import tiny
from tests.test_train import same_weights

WRONG = {"fruit": "animal", "animal": "colour", "colour": "fruit"}
PADDING = "one two three four five"


def pairs(count, padding=""):
    return [
        {
            "prompt": row["prompt"],
            "chosen": f"{row['answer']} {padding}".strip(),
            "rejected": f"{WRONG[row['answer']]} {padding}".strip(),
        }
        for row in tiny.sorting_rows(count)
    ]


def test_pairs_are_trained_by_dpo_and_judged_by_preference(carl, project, scratch):
    tiny.write_rows(scratch / "train.jsonl", pairs(200, PADDING))
    project(training={"learning_rate": 3e-3, "epochs": 2, "beta": 0.5})
    run = carl("train", "--json")
    gate, history = run.json["gate"], run.history
    assert (gate["verdict"], run.json["method"], gate["scorer"]) == ("better", "dpo", "preference")
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert history[-1]["loss"] < 0.4 < history[-1]["accuracy"]
    assert gate["improved"] > 0.8 * gate["n"]
    shown = carl("run", "show", "last").out
    assert "Loss on the chosen replies" in shown
    assert f"{gate['improved']} of {gate['n']} pairs" in shown


def test_in_a_cascade_the_reference_is_the_sft_policy(carl, project, scratch):
    tiny.write_rows(scratch / "train.jsonl", pairs(200))
    stages = [
        {"method": "sft", "steps": 30, "learning_rate": 1e-2},
        {"method": "dpo", "steps": 4, "learning_rate": 1e-3},
        {"method": "grpo", "steps": 2, "kl": 0.1},
    ]
    project(training={"stages": stages})
    run = carl("train", "--json")
    history = run.history
    assert [line["stage"] for line in history] == ["sft"] * 30 + ["dpo"] * 4 + ["grpo"] * 2
    assert history[30]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert history[33]["margin"] > 0
    assert history[34]["kl"] == pytest.approx(0, abs=1e-8)
    assert (run.json["gate"]["scorer"], run.json["gate"]["verdict"]) == ("exact", "better")


def test_a_stage_may_have_its_own_rows_but_never_the_held_out_prompts(carl, project, scratch):
    tiny.write_rows(scratch / "pairs.jsonl", pairs(200))
    project(training={"stages": [{"method": "sft"}, {"method": "dpo", "data": "pairs.jsonl"}]})
    plan = carl("train", "--json", "--dry-run", "--no-estimate").json
    counts = {name: rows["rows"] for name, rows in plan["data"].items()}
    assert counts == {"train": 160, "stage 1": 160, "test": 40}
    assert "40 for a prompt that is held out" in plan["warnings"][0]["message"]
    carl("train", "--set", "training.steps=1")
    assert carl("eval", "run", "last", "--data", "train.jsonl", "--json").json["n"] == 40
    refused = carl("train", "--json", "--method", "dpo")
    assert (refused.code, "has none" in refused.error["message"]) == (2, True)


def test_sides_that_are_cut_to_the_same_tokens_are_dropped(carl, project, scratch):
    late = {"prompt": "cat", "chosen": f"{PADDING} {PADDING} red", "rejected": f"{PADDING} " * 3}
    tiny.write_rows(scratch / "train.jsonl", [*pairs(20), late])
    project(preprocessing={"max_length": 12, "overlong": "truncate"}, eval={"gate": "none"})
    plan = carl("train", "--json", "--dry-run", "--no-estimate").json
    assert "the same within 12 tokens (line 21)" in plan["warnings"][0]["message"]


def test_a_resumed_stage_keeps_its_reference(carl, project, scratch, monkeypatch):
    from carl.engine import losses
    from carl_core.errors import Interrupted

    tiny.write_rows(scratch / "train.jsonl", pairs(40))
    project(training={"steps": 6, "learning_rate": 1e-2}, eval={"gate": "none"})
    whole, real, calls = carl("train", "--json"), losses.dpo, []

    def stopping_at_the_fifth(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise Interrupted
        return real(*arguments)

    monkeypatch.setattr(losses, "dpo", stopping_at_the_fifth)
    assert carl("train", "--json").code == 130
    assert same_weights(whole, carl("train", "--resume", "last", "--json"))


@pytest.mark.parametrize(
    ("gains", "loss_after", "says"),
    [
        ([1, 2] * 20, 2.1, None),
        ([1, 2] * 20, 5, "no longer write"),
        ([9, -0.1] * 20, 2, "20 of 40"),
    ],
)
def test_a_gain_in_preference_can_be_hollow(gains, loss_after, says):
    def results(scores, loss):
        return [
            Result(str(at), at, score, completion=str(at), phi=0.5, chosen_loss=loss)
            for at, score in enumerate(scores)
        ]

    rules = Rules("metric", checks_answers=False)
    gate = judge(results([0] * 40, 2), results(gains, loss_after), rules)
    assert (gate["verdict"], gate["passed"]) == ("better", says is None)
    assert says is None or says in gate["reasons"][0]


@pytest.mark.slow
def test_losses_match_trls_step_for_step(carl, project, scratch, tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    from carl.engine.adapters import add_adapter
    from carl.engine.types import Lora
    from carl_core.hashing import derive_seed

    rows = [
        {"prompt": [{"role": "user", "content": pair["prompt"]}]}
        | {
            side: [{"role": "assistant", "content": pair[side] + " big" * (at % length)}]
            for side, length in (("chosen", 3), ("rejected", 5))
        }
        for at, pair in enumerate(pairs(8))
    ]
    tiny.write_rows(scratch / "train.jsonl", rows)
    project(training={"steps": 6, "learning_rate": 3e-3, "beta": 0.2}, eval={"gate": "none"})
    run = carl("train", "--json")

    model = AutoModelForCausalLM.from_pretrained(run.json["model"])
    torch.manual_seed(derive_seed(0, "adapter"))
    settings = DPOConfig(
        str(tmp_path / "trl"),
        max_steps=6,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        beta=0.2,
        per_device_train_batch_size=8,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(
        add_adapter(model, Lora(16, 32), None), args=settings, train_dataset=Dataset.from_list(rows)
    )
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    assert theirs[-1]["loss"] < 0.3
    for ours, own in (("loss", "loss"), ("margin", "rewards/margins"), ("grad_norm", "grad_norm")):
        expected = pytest.approx([line[own] for line in theirs], rel=1e-3, abs=1e-5)
        assert [line[ours] for line in run.history] == expected
