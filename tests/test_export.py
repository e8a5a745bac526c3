"""`carl export`, with everything that needs no llama.cpp."""

import json
import shutil
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import carl as library
from carl.engine.chat import Chat
from carl.engine.export import weights
from carl.engine.export.conversation import Conversation
from carl.engine.export.types import Reference, Reloaded, Replay
from carl.ship import agreement
from tests import tiny

LEARNS = {"steps": 60, "learning_rate": 1e-2}
BRIEFLY = {"training": {"steps": 3, "learning_rate": 1e-2}, "eval": {"gate": "none"}}
SYSTEM = "think big"
QUESTION = [{"role": "user", "content": "sort this old six plum"}]


def train(folder, base, rows=None, **blocks):
    """A run's folder. It can outlive the test that made it."""
    folder.mkdir(exist_ok=True)
    config = {"model": {"base": str(base)}, "data": {"train": "rows.jsonl"}}
    for name, block in blocks.items():
        config[name] = config.get(name, {}) | block if isinstance(block, dict) else block
    tiny.write_rows(folder / "rows.jsonl", rows or tiny.sorting_rows(200))
    (folder / "carl.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("CARL_HOME", str(folder / "state"))
        return Path(library.call("train", device="cpu")["run_dir"])


@cache
def _sorter(root):
    """Tied embeddings, a stop token that isn't EOS, and a penalty that would change replies."""
    saved = {"repetition_penalty": 5.0}
    base = tiny.save_model(root / "sorter-base", generation=saved, tie_word_embeddings=True)
    return train(root / "sorter", base, training=LEARNS, preprocessing={"system_prompt": SYSTEM})


@pytest.fixture
def sorter(tmp_path_factory, scratch):
    """A copy of a run that passed its gate."""
    run = _sorter(tmp_path_factory.getbasetemp())
    return shutil.copytree(run, scratch.parent / run.name)


def base_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["model"]["base"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def prompt(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def test_a_merged_export_with_tied_embeddings_gives_the_adapters_logits_and_stops(carl, sorter):
    done = carl("export", sorter, "--format", "merged", "--output", "out", "--json")
    found = done.json["verification"]
    assert (done.code, found["status"], done.warning_codes) == (0, "passed", [])
    assert found["same_replies"] == found["prompts"] == 8
    assert found["mean_gap"] < 1e-4 < 0.1 < found["base_gap"]

    taught = prompt(sorter / "adapter", [{"role": "system", "content": SYSTEM}, *QUESTION])
    assert prompt("out", QUESTION)["input_ids"].tolist() == taught["input_ids"].tolist()
    merged = load("out")
    adapted = peft.PeftModel.from_pretrained(load(base_of(sorter)), sorter / "adapter")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    torch.testing.assert_close(merged(**taught).logits, adapted(**taught).logits, atol=1e-4, rtol=0)
    reply = merged.generate(**taught, max_new_tokens=9)[0, taught["input_ids"].shape[1] :]
    assert reply.tolist() == [tiny.VOCABULARY["fruit"], tiny.END]


def test_the_adapter_is_the_default_and_keeps_its_weights(carl, sorter, scratch):
    done = carl("export", sorter)
    assert (done.code, "passed" in done.out) == (0, True)
    for name in ("adapter_model.safetensors", "base_fingerprint.json"):
        exported = scratch / "rows-adapter" / name
        assert exported.read_bytes() == (sorter / "adapter" / name).read_bytes()
    settings = transformers.GenerationConfig.from_pretrained("rows-adapter")
    assert tiny.END in settings.eos_token_id


@pytest.mark.parametrize(
    ("architecture", "model"),
    [
        ("llama", {"lora": None}),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        ("llama", {"quantize": "4bit"}),
        pytest.param("gpt2", {"quantize": "4bit"}, marks=pytest.mark.slow),
        pytest.param("gemma2", {}, marks=pytest.mark.slow),
        pytest.param("mamba", {}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
    ],
)
def test_other_kinds_of_run_merge(carl, scratch, tiny_model, architecture, model):
    run = train(scratch, tiny_model(architecture), tiny.sorting_rows(9), model=model, **BRIEFLY)
    found = carl("export", run, "--format", "merged", "--json").json["verification"]
    assert found["status"] == "passed"
    assert found["mean_gap"] < found["base_gap"] / 20


def test_half_precision_is_stored_as_asked(carl, sorter):
    done = carl("export", sorter, "--format=merged", "--precision=bf16", "--output=out", "--json")
    assert {each.dtype for each in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert 1e-4 < done.json["verification"]["mean_gap"] < done.json["verification"]["tolerance"]


def _skip_the_merge(patch):
    patch.setattr(weights, "merged", lambda *given: weights.load(*given).unload())


def _after_saving(change):
    def spoil(patch):
        save = Conversation.save
        patch.setattr(Conversation, "save", lambda it, folder: (save(it, folder), change(folder)))

    return spoil


def _fill_with_nan(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] *= torch.nan
    save_file(tensors, folder / "model.safetensors")


def _write(name, text):
    return _after_saving(lambda folder: (folder / name).write_text(text))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_skip_the_merge, "can't be told from the untrained model"),
        (_write("generation_config.json", '{"eos_token_id": 2}'), "doesn't stop at token 3"),
        (_write("chat_template.jinja", tiny.CHAT_TEMPLATE), "other tokens than the model was"),
        pytest.param(_write("model.safetensors", "cut"), "Can't load", marks=pytest.mark.slow),
        pytest.param(_after_saving(_fill_with_nan), "off by inf", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_export_fails_and_is_not_kept(carl, sorter, scratch, monkeypatch, spoil, reason):
    spoil(monkeypatch)
    done = carl("export", sorter, "--format", "merged", "--json")
    assert (done.code, done.json["output"], list(scratch.iterdir())) == (3, None, [])
    assert reason in " ".join(done.json["verification"]["reasons"])


def test_the_base_model_fails_even_within_the_tolerance():
    reference = Reference([], (1,), (7,), [{7: -0.5}], untrained=[{7: -0.55}])

    def status(score):
        export = Reloaded("", [Replay((1,), (7,), [{7: score}])], frozenset([7]))
        return agreement.judge([reference], export, [7], tolerance=1)["status"]

    assert [status(-0.51), status(-0.55)] == ["passed", "failed"]


def test_only_an_earlier_export_is_replaced_and_only_when_asked(carl, sorter, scratch, monkeypatch):
    def export(*flags):
        return carl("export", sorter, "--output", "out", "--json", *flags)

    assert export("--no-verify").json["verification"]["status"] == "not_verified"
    assert "--overwrite" in export().error["hint"]
    with monkeypatch.context() as patch:
        _skip_the_merge(patch)
        assert export("--format", "merged", "--overwrite").code == 3
    assert (scratch / "out/adapter_config.json").exists()
    assert export("--format", "merged", "--overwrite", "--no-verify").code == 0
    assert not (scratch / "out/adapter_config.json").exists()
    (scratch / "out/notes.txt").write_text("mine")
    assert "notes.txt" in export("--overwrite").error["message"]
    for place in (".", sorter, sorter / "adapter", "out/notes.txt"):
        assert export("--overwrite", "--output", place).error["code"] == "carl.export.exists"


def test_without_its_data_a_run_is_checked_on_standard_prompts(carl, sorter):
    surface = json.loads((sorter / "training_surface_record.json").read_text())
    surface["data"]["test"]["path"] += ".gone"
    (sorter / "training_surface_record.json").write_text(json.dumps(surface))
    done = carl("export", sorter, "--json")
    assert (done.code, done.warning_codes) == (0, ["carl.export.no_rows"])
    assert done.json["verification"]["prompts"] == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--format", "onnx"], "adapter, merged, gguf"),
        (["--format", "merged", "--precision", "q8_0"], "f32, bf16, f16"),
        (["--precision", "f16"], "another --format"),
        (["--format", "gguf", "--llama-cpp", "nowhere"], "no llama-server in"),
        (["--format", "gguf"], "convert_hf_to_gguf.py"),
    ],
)
def test_what_cant_be_written_is_refused_before_any_work(carl, sorter, scratch, flags, said):
    done = carl("export", sorter, *flags)
    assert (done.code, list(scratch.iterdir())) == (2, [])
    assert said in done.err
    assert "Writing" not in done.err


def test_a_system_prompt_stays_text_in_the_template(tiny_model):
    awkward = '{{ 1 + 1 }} {% endif %} "a" \\n \\" é\r\n\t%} }}'
    conversation = Conversation(Chat(tiny_model()), awkward)
    assert f"<system> {awkward} <end>" in conversation.render(QUESTION)
    assert awkward not in conversation.render([{"role": "system", "content": "big"}, *QUESTION])
