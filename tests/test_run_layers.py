"""`carl run layers`, against what transformers itself returns."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from carl_core.errors import Refused
from tests import tiny

PROMPTS = ["sort this old six plum", "Hello"]
FLAGS = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
FINAL_NORMS = ("norm", "ln_f", "norm_f", "embedding_norm", "final_layer_norm")


def plainly(folder, adapter=None):
    """Each layer's cosine, and the entropy of each layer that attends."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    # Or the last hidden state would be the normed one, which no layer wrote.
    body = getattr(model, "model", model.base_model)
    for name in FINAL_NORMS:
        if hasattr(body, name):
            setattr(body, name, torch.nn.Identity())
    kind = model.config.model_type
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    cosines, entropies = [], []
    for prompt in PROMPTS:
        words = f"<s> <user> {prompt} <end> <assistant>".split()
        ids = torch.tensor([[tiny.VOCABULARY[word] for word in words]])
        with torch.no_grad():
            out = model.eval()(ids, output_hidden_states=True, output_attentions=kind != "mamba")
            states = list(out.hidden_states)
            if kind == "mamba":
                # It leaves out the embeddings, and ends with the normed state as one more.
                states = [model.get_input_embeddings()(ids), *states[:-1]]
        unit = torch.nn.functional.normalize(torch.cat(states), dim=-1)
        cosines.append((unit[:-1] * unit[1:]).sum(-1))
        if weights := getattr(out, "attentions", None):
            entropies.append(torch.distributions.Categorical(torch.cat(weights)).entropy().mean(1))
    return [torch.cat(each, 1).mean(1).tolist() if each else [] for each in (cosines, entropies)]


def assert_equal(layers, folder, adapter=None):
    cosines, entropies = plainly(folder, adapter)
    assert [layer["cosine"] for layer in layers] == pytest.approx(cosines, abs=1e-5)
    found = [each for layer in layers if (each := layer["attention_entropy"]) is not None]
    assert found == pytest.approx(entropies, abs=1e-4)


def with_uneven_norms(folder):
    """A fresh norm only scales, which a cosine can't see. A trained one also turns the stream."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and ("norm" in name.lower() or "ln_" in name):
            weight.data.uniform_(0.2, 2)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "llama"))
        for name in [*tiny.TREE_ARCHITECTURES, *tiny.PLAIN_ARCHITECTURES]
        # transformers gives it Qwen's tokenizer in place of the tiny one.
        if name != "qwen2"
    ],
)
def test_it_equals_the_plain_computation(carl, tmp_path, architecture):
    folder = with_uneven_norms(tiny.save_model(tmp_path / "model", architecture))
    found = carl("run", "layers", folder, *FLAGS, "--json").json
    assert (found["prompts"], found["tokens"], found["cut"]) == (2, 14, 0)
    assert_equal(found["layers"], folder)
    attends = {"mamba": [False, False], "lfm2": [False, True]}.get(architecture, [True, True])
    assert [layer["attention_entropy"] is not None for layer in found["layers"]] == attends
    shown = carl("run", "layers", folder, *FLAGS).out
    assert ("no layer that gives attention weights" in shown) == (not any(attends))
    assert f"{found['layers'][1]['cosine']:.4f}" in shown


@pytest.mark.slow
def test_a_model_that_cant_change_its_attention_kernel(carl, tmp_path):
    sizes = {key: value for key, value in tiny.SIZES.items() if key != "num_key_value_heads"}
    config = transformers.AutoConfig.for_model("falcon", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "falcon")
    tiny.tokenizer().save_pretrained(folder := tmp_path / "falcon")
    found = carl("run", "layers", folder, *FLAGS, "--json").json
    assert found["note"] is None
    assert_equal(found["layers"], folder)


@pytest.mark.slow
def test_a_run_beside_its_start(carl, project, tiny_model, scratch):
    project(data={"eval": "test.jsonl"}, training={"steps": 4, "learning_rate": 0.02})
    run = carl("train", "--json").json
    both = carl("run", "layers", "last", *FLAGS, "--compare", "--json").json
    assert_equal(both["layers"], tiny_model(), run["adapter_dir"])
    assert_equal(both["start"]["layers"], tiny_model())
    assert both["layers"] != both["start"]["layers"]
    before = carl("run", "layers", "last", *FLAGS, "--before", "--json").json
    assert before["layers"] == both["start"]["layers"]

    own = carl("run", "layers", "last", "--json").json
    assert own["prompts"] == 16
    assert own == carl("run", "layers", "last", "--data", "test.jsonl", "--json").json
    shown = carl("run", "layers", "last", "--rows", 3, "--max-tokens", 4, "--compare").out
    assert "3, of 12 tokens in all; 3 cut short" in shown and "at start" in shown
    tiny.write_rows(scratch / "test.jsonl", tiny.sorting_rows(30))
    assert carl("run", "layers", "last", "--json").error["code"] == "carl.data.changed"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "has no held-out rows"),
        (["--prompt", " "], "is empty"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt", "a", "--data", "x.csv"], "both given"),
        (["--prompt", "a", "--compare"], "has no start"),
        (["--prompt", "a", "--rows", "0"], "at least 1"),
    ],
)
def test_bad_usage(carl, tiny_model, flags, said):
    refused = carl("run", "layers", tiny_model(), *flags, "--json")
    assert (refused.code, said in refused.error["message"]) == (2, True)


@pytest.mark.slow
def test_a_run_that_recorded_no_columns(carl, project):
    project(training={"steps": 1}, eval={"gate": "none"})
    file = Path(carl("train", "--json").json["run_dir"], "training_surface_record.json")
    surface = json.loads(file.read_text())
    del surface["data"]["train"]["columns"]
    file.write_text(json.dumps(surface))
    assert carl("run", "layers", "last", "--prompt", "sort this", "--json").json["prompts"] == 1


def test_an_agent_takes_no_prompts_from_outside_its_project(agent, scratch):
    (scratch / "model").mkdir()
    outside = tiny.write_rows(scratch.parent / "rows.jsonl", tiny.sorting_rows(3))
    with pytest.raises(Refused, match=r"rows\.jsonl"):
        agent().call("run.layers", model="./model", data=str(outside))
