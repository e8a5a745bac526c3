"""Compiled and recomputed layers against transformers and PEFT used in the most ordinary way."""

import math

import pytest
import torch

from carl.engine import losses
from carl.engine.learner import Learner
from carl.engine.policy import Policy
from carl.engine.types import Lora, ModelSpec
from carl_core.errors import InputError
from tests import tiny
from tests.test_engine import ALL, DEVICE, assert_same_gradients, batch, logprobs, pairs
from tests.test_engine import load as load
from tests.test_engine import small_blocks as small_blocks

QUICK = ("llama", "gpt2")


def assert_learns_as(policy, reference):
    expected = -torch.cat([logprobs(reference, example) for example in batch()]).mean()
    expected.backward()
    assert losses.sft(policy, batch())["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(policy, reference)


def gradients(policy):
    found = torch.cat([weight.grad.flatten() for weight in policy.trainable.values()])
    policy.model.zero_grad()
    return found


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    "architecture", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in ALL]
)
def test_recomputed_layers_give_the_ordinary_gradients(load, architecture, lora):
    policy, reference = load(architecture, lora, token_budget=48)
    policy.set_layers(compiled=False, recomputed=True)
    assert_learns_as(policy, reference)


def test_recomputed_layers_keep_less_and_draw_the_same_dropout(tiny_model):
    policy = Policy(ModelSpec(tiny_model(), lora=Lora(4, 8, 0.5), device=DEVICE), [tiny.END], 512)
    found = []
    for recomputed in (False, True, False):
        policy.set_layers(compiled=False, recomputed=recomputed)
        kept = []

        def keep(tensor, kept=kept):
            kept.append(tensor.nbytes)
            return tensor

        with (
            Learner(policy).dropout(3),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
        ):
            losses.sft(policy, batch())
        found.append((sum(kept), gradients(policy)))
    (plain, wanted), (less, got), (again, _) = found
    assert less < plain / 3
    assert again == plain
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(("lora", "dtype"), [(True, "float32"), (False, "bfloat16")])
def test_recomputed_layers_give_the_same_dpo_gradients(load, lora, dtype):
    policy, _ = load(lora=lora, dtype=dtype, token_budget=32)
    anchors, found = losses.dpo_reference(policy, pairs()), []
    for recomputed in (False, True):
        policy.set_layers(compiled=False, recomputed=recomputed)
        losses.dpo(policy, pairs(), anchors, 0.3)
        found.append(gradients(policy))
    assert found[0].any()
    torch.testing.assert_close(*found)


def test_a_model_without_such_layers_is_refused(load, monkeypatch):
    monkeypatch.setattr("carl.engine.layers.GradientCheckpointingLayer", type(None))
    policy, _ = load()
    with pytest.raises(InputError, match=r"no layers that training\.gradient_checkpointing"):
        policy.set_layers(compiled=False, recomputed=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "lora", "recomputed"),
    [("llama", True, False), ("llama", False, True), ("gpt2", True, False), ("mamba", True, False)],
)
def test_compiled_layers_give_the_ordinary_gradients(load, architecture, lora, recomputed):
    policy, reference = load(architecture, lora, token_budget=48)
    policy.set_layers(compiled=True, recomputed=recomputed)
    with torch.profiler.profile() as seen, torch.compiler.set_stance("fail_on_recompile"):
        assert_learns_as(policy, reference)
    assert any("CompiledFunction" in event.name for event in seen.events())


@pytest.mark.slow
def test_compiled_dpo_starts_level_with_its_reference_in_bfloat16(load):
    policy, _ = load(dtype="bfloat16")
    policy.set_layers(compiled=True, recomputed=False)
    anchors = losses.dpo_reference(policy, pairs())
    assert losses.dpo(policy, pairs(), anchors, 0.3)["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_compiled_layers_draw_the_same_dropout(tiny_model):
    policy = Policy(ModelSpec(tiny_model(), lora=Lora(4, 8, 0.5), device=DEVICE), [tiny.END], 512)
    found = []
    for compiled, recomputed in ((False, False), (True, False), (True, True)):
        policy.set_layers(compiled=compiled, recomputed=recomputed)
        with Learner(policy).dropout(3):
            losses.sft(policy, batch())
        found.append(gradients(policy))
    torch.testing.assert_close(found[1], found[0])
    torch.testing.assert_close(found[2], found[0])


@pytest.mark.slow
def test_a_deep_model_is_compiled_once_and_not_for_each_layer(tmp_path):
    model = tiny.save_model(tmp_path / "deep", num_hidden_layers=10)
    policy = Policy(ModelSpec(model, lora=Lora(4, 8), device=DEVICE), [tiny.END], 512)
    losses.sft(policy, batch())
    wanted = gradients(policy)
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        policy.set_layers(compiled=True, recomputed=False)
        losses.sft(policy, batch())
    torch.testing.assert_close(gradients(policy), wanted)
