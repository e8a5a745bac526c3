"""CoherenceCallback, in the real trainers of transformers and TRL."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
import torch
import transformers

import carl as package
from carl_core import coherence
from tests import tiny

PARTS = ("phi", "multiscale", "cloud", "discontinuity", "kuramoto_r")
QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "report_to": []}


def load(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **changes)


def expected(model, sequences):
    """By the definition, from each (ids, first trained position) alone, unpadded."""
    traces = []
    for ids, start in sequences:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([ids])).logits[0, start - 1 : -1].double()
        given = torch.distributions.Categorical(logits=logits)
        phi = [coherence.phi_of(each, logits.shape[-1]) for each in given.entropy().tolist()]
        chosen = given.log_prob(torch.tensor(ids[start:])).exp().tolist()
        traces.append(coherence.trace(phi, chosen))
    return {part: fmean(getattr(each, part) for each in traces) for part in PARTS} | {
        "coherence": fmean(each.composite() for each in traces),
        "crystallizations": sum(each.crystallizations for each in traces),
    }


def assert_holds(logged, wanted):
    assert {key: logged[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)


SEQUENCES = [([1, *range(7 + at, 15 + 2 * at)], 3 + at) for at in range(4)]


def padded(sequences):
    width = max(len(ids) for ids, _ in sequences)
    return [
        {
            "input_ids": ids + [2] * (width - len(ids)),
            "attention_mask": [1] * len(ids) + [0] * (width - len(ids)),
            "labels": [-100] * start + ids[start:] + [-100] * (width - len(ids)),
        }
        for ids, start in sequences
    ]


def train(model, callbacks, rows=None, **changes):
    settings = QUIET | {"max_steps": 3, "learning_rate": 1e-2, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments("out", **settings | changes)
    rows = rows or padded(SEQUENCES)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train()
    return trainer


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


class Reporter(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **given):
        self.logs.append(dict(logs))


def test_a_trainer_logs_the_defined_values_and_trains_as_before(carl, tiny_model, scratch):
    folder, reporter = tiny_model(), Reporter()
    callbacks = [reporter, package.CoherenceCallback()]
    trainer = train(load(folder), callbacks, save_strategy="steps", save_steps=3)
    stored = json.loads((scratch / "out/checkpoint-3/trainer_state.json").read_text())
    for first in (stored["log_history"][0], reporter.logs[0]):
        assert_holds(first, expected(load(folder), SEQUENCES))
    assert not any(each._forward_hooks for each in trainer.model.modules())
    assert carl("observe", "out", "--json").json["stages"][0]["curves"]["phi"]["count"] == 3

    lists = ([], [package.CoherenceCallback()])
    assert same_weights(*(train(load(folder, attention_dropout=0.3), it).model for it in lists))


@pytest.mark.slow
def test_importing_carl_needs_no_torch_until_the_callback_is_asked_for():
    code = "import sys; from carl import *; assert 'torch' not in sys.modules\n"
    code += "from carl import CoherenceCallback; assert 'torch' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_packed_rows_are_measured_apart_and_the_cap_holds(tiny_model):
    folder, rows = tiny_model(), [padded([each])[0] for each in SEQUENCES]
    row = {key: [it for each in rows for it in each[key]] for key in ("input_ids", "labels")}
    row["position_ids"] = [at for ids, _ in SEQUENCES for at in range(len(ids))]
    for most in (None, 2):
        model = load(folder, use_cache=False)
        trainer = train(model, [package.CoherenceCallback(most)], [row], max_steps=1)
        assert_holds(trainer.state.log_history[0], expected(load(folder), SEQUENCES[:most]))
    with pytest.raises(package.CarlError, match="max_sequences"):
        package.CoherenceCallback(0)


@pytest.mark.slow
def test_what_cannot_be_measured_is_said_once_and_training_goes_on(tiny_model):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model())
    rows = [row | {"labels": at % 2} for at, row in enumerate(padded(SEQUENCES))]
    with pytest.warns(RuntimeWarning, match="doesn't predict next tokens") as said:
        trainer = train(model, [package.CoherenceCallback()], rows)
    assert sum("Coherence" in str(each.message) for each in said) == 1
    assert trainer.state.global_step == 3 and "phi" not in trainer.state.log_history[0]

    with pytest.warns(RuntimeWarning, match="prompts are measured too"):
        trainer = train(load(tiny_model()), [package.CoherenceCallback], label_smoothing_factor=0.1)
    whole = [(ids, 1) for ids, _ in SEQUENCES]
    assert_holds(trainer.state.log_history[0], expected(load(tiny_model()), whole))


def trl_trainer(kind, folder, callbacks, lora=False, **changes):
    import datasets
    import peft
    import trl

    rows = tiny.sorting_rows(4)
    given = {"peft_config": peft.LoraConfig(lora_dropout=0.2, target_modules="all-linear")}
    given = given if lora else {}
    settings = QUIET | {"max_steps": 3, "learning_rate": 1e-2, "save_strategy": "no", "bf16": False}
    settings |= {"per_device_train_batch_size": 4}
    if kind == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 9, "temperature": 0.6}
        settings |= {"beta": 0.1}
        given["reward_funcs"] = changes.pop("reward")
    elif kind == "DPO":
        rows = [{"prompt": it["prompt"], "chosen": " cat dog", "rejected": " red"} for it in rows]
    else:
        rows = [{"prompt": it["prompt"], "completion": f" {it['answer']} cat dog"} for it in rows]
    transformers.set_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=load(folder),
        args=getattr(trl, f"{kind}Config")("out", **settings | changes),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
        **given,
    )
    trainer.train()
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "granite", "gemma2"])
def test_trl_sft_with_scaled_and_capped_logits(tiny_model, architecture):
    folder = tiny_model(architecture)
    trainer = trl_trainer("SFT", folder, [package.CoherenceCallback()])
    sequences = [(it["input_ids"], len(it["input_ids"]) - 4) for it in trainer.train_dataset]
    assert_holds(trainer.state.log_history[0], expected(load(folder), sequences))


@pytest.mark.slow
def test_trl_grpo_is_measured_before_the_temperature_and_reaches_tensorboard(tiny_model, scratch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sampled = []

    def reward(prompts, completion_ids, **given):
        asked = tiny.tokenizer()(prompts)["input_ids"]
        sampled.append([(a + b, len(a)) for a, b in zip(asked, completion_ids, strict=True)])
        return [float(sum(ids) % 3) for ids in completion_ids]

    folder, callbacks = tiny_model("granite"), [package.CoherenceCallback()]
    trainer = trl_trainer("GRPO", folder, callbacks, reward=reward, report_to=["tensorboard"])
    history = trainer.state.log_history
    assert_holds(history[0], expected(load(folder), sampled[0]))
    events = EventAccumulator(str(next(scratch.rglob("events.out.*")))).Reload()
    drawn = [each.value for each in events.Scalars("train/phi")]
    assert drawn == pytest.approx([line["phi"] for line in history[:3]])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bf16"), [("SFT", True), ("DPO", False), ("GRPO", False)])
def test_trl_with_lora_and_dropout_ends_with_the_same_weights(tiny_model, kind, bf16):
    def reward(completion_ids, **given):
        return [float(sum(ids) % 3) for ids in completion_ids]

    changes = {"bf16": bf16} | ({"reward": reward} if kind == "GRPO" else {})
    plain, watched = (
        trl_trainer(kind, tiny_model(), callbacks, lora=True, **changes)
        for callbacks in ([], [package.CoherenceCallback()])
    )
    assert same_weights(plain.model, watched.model)
    assert all(0 < line["phi"] < 1 for line in watched.state.log_history[:3])
