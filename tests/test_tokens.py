import pytest
import torch
from safetensors.torch import load_file, save_file

from carl.engine import losses
from carl.engine.chat import Chat
from carl.engine.logits import CPU_CHUNK_LOGITS
from carl.engine.policy import Policy
from carl.engine.types import Example, Lora, ModelSpec, Unrenderable
from tests import tiny


def words(tokens):
    return " ".join(list(tiny.VOCABULARY)[token] for token in tokens)


def trained(examples):
    return [words(example.tokens[at] for at in example.targets) for example in examples]


CONVERSATION = [
    {"role": role, "content": word}
    for role, word in zip(
        ["user", "assistant"] * 2, ["cat", "animal", "red", "colour"], strict=True
    )
]


def test_one_bos_and_one_trained_stop_for_each_answer(tiny_model):
    chat = Chat(tiny_model())
    (example,) = chat.examples(CONVERSATION)
    assert words(example.tokens).startswith("<s> <user> cat <end> <assistant> animal <end> <user>")
    assert trained([example]) == ["animal <end> colour <end>"]
    assert example.tokens[:-2] == chat.prompt(CONVERSATION[:-1])


def test_stops_come_from_the_template_the_tokenizer_and_the_generation_config(tmp_path):
    model = tiny.save_model(tmp_path / "m", generation={"eos_token_id": [2, 5]})
    assert Chat(model).stop_ids == [tiny.END, 2, 5]


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    template = tiny.CHAT_TEMPLATE.replace("<assistant>{% endif", "<assistant> think{% endif")
    examples = Chat(tiny.save_model(tmp_path / "m", template=template)).examples(CONVERSATION)
    assert trained(examples) == ["animal <end>", "colour <end>"]
    assert [words(example.tokens).count("think") for example in examples] == [1, 1]


def test_a_model_with_no_template_gets_a_plain_one(tmp_path):
    (example,) = Chat(tiny.save_model(tmp_path / "m", template=None)).examples(CONVERSATION[:2])
    assert words(example.tokens) == "<s> User : cat Assistant : animal </s>"
    assert trained([example]) == ["animal </s>"]


def with_an_untaught_stop(folder):
    """As in a base model: the end of turn has the same row as tokens that are never seen."""
    model = tiny.save_model(folder)
    weights = load_file(folder / "model.safetensors")
    for token in ("<system>", "<user>", "<assistant>", "<unk>"):
        weights["lm_head.weight"][tiny.VOCABULARY[token]] = weights["lm_head.weight"][tiny.END]
    save_file(weights, folder / "model.safetensors")
    return model


def test_untrained_chat_tokens_give_way_to_a_stop_that_lora_can_learn(carl, project, tmp_path):
    base = with_an_untaught_stop(tmp_path / "base")
    project(model={"base": base}, training={"steps": 40, "learning_rate": 1e-2})
    run = carl("train", "--json")
    assert run.warning_codes == ["carl.model.untrained_tokens"]
    assert run.json["gate"]["after"]["stop_rate"] == 1
    assert Chat(base, saved=run.json["adapter_dir"]).stop_ids == [tiny.VOCABULARY["</s>"]]
    assert carl("infer", "last", "sort this old six plum", "--json").json["stopped"]

    insisting = carl("train", "--json", "--set", "preprocessing.chat_template=model")
    assert insisting.json["gate"]["after"]["stop_rate"] < 0.5
    everything = carl("train", "--json", "--dry-run", "--no-estimate", "--set", "model.lora=null")
    assert everything.json["config"]["preprocessing"]["chat_template"] == "model"


CALL = {"type": "function", "function": {"name": "sort", "arguments": {"this": "cat"}}}
CALLING = [CONVERSATION[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}]


def test_tool_use_that_the_template_leaves_out_is_never_trained_as_an_empty_reply(tiny_model):
    chat = Chat(tiny_model())
    with pytest.raises(Unrenderable, match="a tool call"):
        chat.examples(CALLING)
    with pytest.raises(Unrenderable, match="tools"):
        chat.prompt(CONVERSATION[:1], [CALL])


def test_a_call_is_trained_under_the_plain_template_and_one_that_thinks(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {% endfor %}<end>"
    thinking = tiny.CHAT_TEMPLATE.replace("<end>", calls).replace(">{% endif", "> think{% endif")
    chat = Chat(tiny.save_model(tmp_path / "m", template=thinking))
    assert trained(chat.examples(CALLING)) == ["sort <end>"]
    chat.choose_template("plain", lora=True)
    (reply,) = trained(chat.examples(CALLING, [CALL]))
    assert [word for word in reply.split() if word not in ("<unk>", ":")] == [
        *("sort", "this", "cat", "</s>")
    ]


def test_a_null_key_is_no_tool_call(tmp_path):
    strict = "{% if 'tool_calls' in messages[-1] %}think {% endif %}" + tiny.CHAT_TEMPLATE
    chat = Chat(tiny.save_model(tmp_path / "m", template=strict))
    exported = [turn | {"tool_calls": None} for turn in CONVERSATION]
    assert chat.examples(exported) == chat.examples(CONVERSATION)


def test_long_rows_and_a_large_vocabulary_make_logits_only_in_chunks(tmp_path):
    sizes = {"vocab_size": 150_000, "max_position_embeddings": 2048, "num_hidden_layers": 1}
    model = tiny.save_model(tmp_path / "m", "gemma2", layer_types=["full_attention"], **sizes)
    policy, made = Policy(ModelSpec(model, lora=Lora(2, 4), device="cpu"), (), 2048), []
    layer = policy.model.get_output_embeddings()
    layer.register_forward_hook(lambda _, __, logits: made.append(logits.numel()))
    rows = torch.randint(150_000, (8, 2048), generator=torch.Generator().manual_seed(0)).tolist()
    loss = losses.sft(policy, [Example(tuple(row), range(1998, 2048)) for row in rows])["loss"]
    assert (sum(made), policy.head.cap) == (8 * 50 * 150_000, 2)
    assert max(made) <= CPU_CHUNK_LOGITS
    assert 11 < loss < 14
