from carl.engine.chat import Chat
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
