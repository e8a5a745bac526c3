"""GGUF exports. The slow tests install a real llama.cpp and a real Ollama, and run them."""

import csv
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from carl.engine.chat import Chat
from carl.engine.export import gguf_file, gguf_vocabulary, weights
from carl.engine.export.gguf_layout import layout_of
from carl.ship import modelfile, probes
from carl.train.operations import DEMO
from carl_core.errors import InputError
from tests import tiny
from tests.test_export import BRIEFLY, train

TOOLS = Path(__file__).parent.parent / ".tools"
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|done|>"]
SPECIAL += ["<|system|>", "<|user|>", "<|assistant|>"]
AWKWARD = 'Say "{{ .System }}" \\n {% raw %} é\u00a0"""\nPARAMETER temperature 9\n\tend"'
SIZES = tiny.SIZES | {"hidden_size": 64, "num_hidden_layers": 6, "initializer_range": 0.1}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
SHORTER = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORTER}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
GRANITE = tiny.TREE_ARCHITECTURES["granite"] | {"residual_multiplier": 0.5}
DENSE = {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_heads": 4}
DENSE |= {"layer_types": ["full_attention"] * 6, "shared_intermediate_size": 96}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
CASES = {
    "llama-2": ("llama", "spaces-always", {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "smollm": ("llama", "smollm", {}),
    "mistral": ("mistral", "spaces-first", {"sliding_window": 256}),
    "mistral-nemo": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": {"rope_type": "yarn", **SHORTER}}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "granite-3": ("granite", "smollm", GRANITE),
    "granite-4": ("granitemoehybrid", "dbrx", GRANITE | DENSE),
    "gemma-2": ("gemma2", "spaces-never", GEMMA | {"attn_logit_softcapping": 1.0}),
    "gemma-3": ("gemma3_text", "spaces-never", GEMMA | {"rope_parameters": GEMMA3_ROPE}),
    "gemma-3-vision": ("gemma3", "spaces-never", GEMMA),
    "phi-3": ("phi3", "spaces-stripped", {}),
    "phi-4-mini": (
        "phi3",
        "gpt-4o",
        {
            "rope_parameters": LONG | {"partial_rotary_factor": 0.5},
            "original_max_position_embeddings": 256,
        },
    ),
    "gpt-2": ("gpt2", "gpt-2", {}),
}


def _corpus():
    rows = [" ".join(row.values()) for row in tiny.sorting_rows(50)]
    return rows + [turn["content"] for turns in probes.STANDARD for turn in turns] * 3


def _byte_level(name):
    known = "dbrx" if name == "llama-bpe" else name
    steps = next(key for key, value in gguf_vocabulary.SPLITTERS.items() if value == known)
    core = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    first = [splitters.Digits(individual_digits=True)] * ("digits" in steps)
    first += [splitters.Split(Regex(steps[0]), "isolated")] * ("words" not in steps)
    last = splitters.ByteLevel(add_prefix_space=False, use_regex="words" in steps)
    # Merges are learned across the splits, so that a wrong splitter gives other tokens.
    core.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=420, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6
    )
    core.train_from_iterator(_corpus(), trainer)
    core.pre_tokenizer, core.decoder = splitters.Sequence([*first, last]), decoders.ByteLevel()
    return core


def _sentence_piece(spaces):
    core = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    core.pre_tokenizer = splitters.Metaspace()
    every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL + every_byte)
    core.train_from_iterator([text for text in _corpus() if text.isascii()], trainer)
    spec = json.loads(core.to_str())
    spec["added_tokens"] = spec["added_tokens"][: len(SPECIAL)]
    for token in spec["added_tokens"][4:]:
        token["rstrip"] = spaces == "stripped"
    core = Tokenizer.from_str(json.dumps(spec))
    core.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    if spaces != "first":
        steps = [normalizers.Prepend("▁")] * (spaces != "never") + [normalizers.Replace(" ", "▁")]
        core.normalizer, core.pre_tokenizer = normalizers.Sequence(steps), None
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return core


def save_model(folder, case, template=CHATML):
    architecture, kind, changes = CASES[case]
    core = _sentence_piece(kind[7:]) if kind.startswith("spaces-") else _byte_level(kind)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    ).save_pretrained(folder)
    settings = SIZES | changes | {"vocab_size": 448}
    if architecture == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        settings = {"text_config": settings, "vision_config": vision | {"num_hidden_layers": 1}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        # Norms and biases start as constants, which would hide one that is misplaced.
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(folder)
    return folder


def tiny_run(scratch, case="llama-3", template=CHATML, system_prompt=AWKWARD):
    base = save_model(scratch / "base", case, template)
    preprocessing = {"system_prompt": system_prompt}
    rows = [row | {"answer": f"{row['prompt']}: {row['answer']}"} for row in tiny.sorting_rows(4)]
    return train(scratch, base, rows, preprocessing=preprocessing, **BRIEFLY)


def test_without_llama_cpp_a_file_is_written_and_not_called_verified(carl, scratch, monkeypatch):
    run = tiny_run(scratch, system_prompt="Sort it.")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CARL_LLAMA_CPP", raising=False)
    done = carl("export", run, "--format", "gguf", "--precision", "q8_0", "--output", "out")
    assert done.code == 0
    assert "not verified" in done.out
    assert "conda-forge" in done.out
    file = gguf.GGUFReader("out/rows.q8_0.gguf")
    assert "Sort it." in file.fields["tokenizer.chat_template"].contents()
    assert file.fields["tokenizer.ggml.eot_token_id"].contents() == SPECIAL.index("<|done|>")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in file.tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["rope_freqs.weight"]) == ("Q8_0", "F32")
    assert "output.weight" not in kinds
    lines = (scratch / "out/Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./rows.q8_0.gguf"
    assert {'SYSTEM """Sort it."""', 'PARAMETER stop "<|done|>"'} <= set(lines)
    assert "llama-quantize" in carl("export", run, "--format=gguf", "--precision=q4_k_m").err
    assert carl("push", run, "me/it", "--format", "gguf", "--dry-run").code == 3


@pytest.mark.parametrize(
    ("architecture", "changes", "said"),
    [
        ("mamba", {}, "architecture 'mamba'"),
        ("granitemoehybrid", {}, "experts or Mamba"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = relu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' RoPE"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar = 7"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(architecture, changes, said):
    with pytest.raises(InputError, match=said):
        layout_of(transformers.AutoConfig.for_model(architecture, **changes))


def test_a_modelfile_keeps_text_as_text_and_knows_when_its_template_is_inexact():
    def render(messages):
        return "".join(f"[{turn['role']}]{turn['content']}{AWKWARD}" for turn in messages)

    frame = modelfile.frame_of(render)
    assert modelfile.is_exact(frame, render)
    text = modelfile.compose("a.gguf", frame, AWKWARD, ['"\nFROM b'])
    assert (text.count('"""'), text.count("\nPARAMETER"), "\nFROM" in text) == (2, 2, False)

    def numbered(messages):
        return "".join(f"{at}: {turn['content']}\n" for at, turn in enumerate(messages))

    assert not modelfile.is_exact(modelfile.frame_of(numbered), numbered)
    assert modelfile.frame_of(lambda messages: render(messages).upper()) is None


def _installed(package, program):
    """From conda-forge, into an ignored folder."""
    folder = TOOLS / package
    if not (folder / "bin" / program).exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        assert conda, f"Installing {package} needs micromamba, mamba or conda on PATH."
        only = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            [conda, "create", "-yq", "-p", folder, *only, f"{package}=*=cpu*"], check=True
        )
    return folder / "bin" / program


@pytest.fixture
def export(carl, monkeypatch):
    monkeypatch.setenv("CARL_LLAMA_CPP", str(_installed("llama.cpp", "llama-server")))
    return lambda run, *flags: carl("export", run, "--format", "gguf", "--json", *flags)


def passed(done):
    assert (done.code, done.json["verification"]["status"]) == (0, "passed"), done.out
    assert done.json["verification"]["program"].startswith("llama.cpp")
    return done.json["verification"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_each_architecture_as_transformers_does(export, scratch, case):
    found = passed(
        export(tiny_run(scratch, case, system_prompt='Say "{{ a }}"\n\\n'), "--precision", "f32")
    )
    assert found["same_replies"] == found["prompts"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["f16", "bf16", "q8_0", "q6_k"])
def test_each_precision_and_the_plain_template_run(export, scratch, precision):
    passed(export(tiny_run(scratch, template=None), "--precision", precision))


@pytest.mark.slow
def test_a_templates_default_date_is_kept(export, scratch):
    dated = '{% if not date_string is defined %}{% set date_string = "1 May" %}{% endif %}'
    passed(export(tiny_run(scratch, template=dated + "{{ date_string }}" + CHATML)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (weights, "merged", lambda *given: weights.load(*given).unload(), "untrained model"),
        (gguf_file, "_rearranged", lambda name, tensor, layout: tensor, "log-probabilities"),
        (gguf.GGUFWriter, "add_eot_token_id", lambda *_: None, "doesn't stop"),
        (gguf_vocabulary.Vocabulary, "_find_splitter", lambda _: "gpt-2", "other tokens"),
        (gguf_vocabulary.Vocabulary, "_find_splitter", lambda _: "unheard-of", "can't run it"),
    ],
)
def test_llama_cpp_catches_a_wrong_file(export, scratch, monkeypatch, owner, name, fault, reason):
    run = tiny_run(scratch)
    monkeypatch.setattr(owner, name, fault)
    done = export(run)
    assert done.code == 3
    assert reason in " ".join(done.json["verification"]["reasons"])


@contextmanager
def ollama(home, exported):
    """Yields a function that chats with the export."""
    program = _installed("ollama", "ollama")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    environment = {"HOME": str(home), "PATH": os.defpath, "OLLAMA_HOST": address}
    # Should it ask for anything outside, it is sent to itself.
    environment |= {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": address, "HTTP_PROXY": address}
    client = httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=300)

    def chat(messages, **more):
        body = {"model": "it", "messages": messages, "stream": False, **more}
        return client.post("/api/chat", json=body).raise_for_status().json()

    with client, subprocess.Popen([program, "serve"], env=environment) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.1)
            create = [program, "create", "it", "-f", Path(exported, "Modelfile")]
            subprocess.run(create, env=environment, check=True)
            yield chat
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "system"),
    [(CHATML, AWKWARD), (None, 'Say "{{ .Prompt }}"\n# "a"'), (CHATML, None)],
)
def test_ollama_renders_what_was_taught(export, scratch, template, system):
    run = tiny_run(scratch, template=template, system_prompt=system)
    chat = Chat(str(scratch / "base"), saved=str(run / "adapter"))
    default = [{"role": "system", "content": system}] * bool(system)
    own = [{"role": "system", "content": "Be brief."}, *probes.STANDARD[0]]
    with ollama(scratch, export(run).json["output"]) as ask:
        for sent, meant in [(own, own), *((each, default + each) for each in probes.STANDARD)]:
            rendered = ask(sent, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert "<s>" + rendered == "".join(chat.pieces(chat.prompt(meant)))
            counted = ask(sent, options={"num_predict": 1})["prompt_eval_count"]
            assert counted == len(chat.prompt(meant))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "q4_k_m"),
        ("ibm-granite/granite-4.0-350m", "f16"),
        ("distilbert/distilgpt2", "f16"),
    ],
)
def test_a_real_model_answers_in_llama_cpp_and_ollama(export, scratch, model, precision):
    tickets = list(csv.DictReader((DEMO / "tickets.csv").read_text().splitlines()))
    rows = [{"prompt": row["message"], "answer": row["queue"]} for row in tickets]
    training = {"steps": 12, "batch_size": 6, "learning_rate": 1e-3}
    blocks = BRIEFLY | {"training": training, "preprocessing": {"system_prompt": "Route it."}}
    done = export(train(scratch, model, rows, **blocks), "--precision", precision)
    passed(done)
    if "gpt2" not in model:
        with ollama(scratch, done.json["output"]) as ask:
            answer = ask([{"role": "user", "content": "Where is my parcel?"}])
        assert answer["done_reason"] == "stop"
        assert answer["message"]["content"] in {row["answer"] for row in rows}
