"""De-duplication, eval overlap, and the embeddings behind the semantic step."""

import json
import random
import shutil
import string

import pytest
import torch
import transformers
from safetensors.torch import save_file

from carl.data.curation import phrases, semantic
from carl.engine.embedding import Encoder
from tests import tiny
from tests.test_curation import curate, kept, lineage, turns  # noqa: F401 - `curate` is a fixture

# ruff: noqa: F811

TEMPLATE = (
    "You are sorting messages for a busy help desk. Read the message below with care, think about "
    "what the customer needs, and reply with the name of one queue and nothing else. Never explain "
    "your choice, never apologise, and never ask the customer a question. The message is: "
)


def prose(seed, words=40):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def edited(text, *places):
    return " ".join("other" if at in places else word for at, word in enumerate(text.split()))


def pairs_of(done):
    return {entry["row"]: entry["duplicate_of"] for entry in lineage(done) if not entry["kept"]}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tiny.VOCABULARY), intermediate_size=32, **sizes)
    model = transformers.BertModel(config)
    # Without positions, the same words in another order mean the same: a paraphrase.
    model.embeddings.position_embeddings.weight.data.zero_()
    model.embeddings.token_type_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_exact_duplicates(curate):
    rows = [
        {"prompt": "What is 6 x 7?", "answer": "42", "id": 1},
        {"prompt": "What is 6 x 7?", "answer": "42", "id": 2},
        {"prompt": "what is  6 x 7? ", "answer": "42"},
        {"prompt": "What is 6 x 7?", "answer": "Forty-two"},
        {"prompt": "Guess", "target": 1},
        {"prompt": "Guess", "target": 2},
    ]
    assert pairs_of(curate(rows, ["exact_dedup"])) == {2: 1}
    assert pairs_of(curate(rows, [{"exact_dedup": {"normalise": True}}])) == {2: 1, 3: 1}
    assert pairs_of(curate(rows, [{"exact_dedup": {"part": "prompt"}}])) == {2: 1, 4: 1, 6: 5}


def test_fuzzy_finds_what_comparing_every_pair_finds(curate):
    def grams(text):
        return {f" {text} "[at : at + 5] for at in range(len(text) - 2)}

    texts = [prose(seed) for seed in range(120)]
    texts += [edited(text, *range(0, 3 * (at % 6 + 1), 3)) for at, text in enumerate(texts)]
    sets = [*map(grams, texts)]
    similar = {
        at + 121: len(a & b) / len(a | b)
        for at, (a, b) in enumerate(zip(sets[:120], sets[120:], strict=True))
    }
    expected = {row for row, similarity in similar.items() if similarity >= 0.8}
    done = curate([{"text": text} for text in texts], ["fuzzy_dedup"])
    found = pairs_of(done)
    assert 30 < len(expected) < 90
    assert found.keys() <= expected and len(found) >= len(expected) - 1
    for row, earlier in found.items():
        assert (earlier, lineage(done)[row - 1]["similarity"]) == (
            row - 120,
            round(similar[row], 3),
        )


def test_a_shared_template_is_not_a_likeness(curate, monkeypatch):
    monkeypatch.setattr(phrases, "HASHES_IN_MEMORY", 200)
    asks = [prose(seed, 4) for seed in range(30)]
    asks += [asks[3].upper() + "!"]
    inline = [{"prompt": TEMPLATE + ask, "answer": "billing"} for ask in asks]
    done = curate(inline, ["fuzzy_dedup"])
    assert pairs_of(done) == {31: 4}
    assert sum(done.json["steps"][1]["notes"].values()) == 31
    assert len(kept(curate(inline, [{"fuzzy_dedup": {"template_rows": None}}]))) < 5
    apart = [
        {"system": TEMPLATE, "prompt": ask, "answer": "billing"} for ask in asks[2:4] + asks[30:]
    ]
    assert pairs_of(curate(apart, ["fuzzy_dedup"])) == {3: 2}


def test_a_different_answer_or_context_is_not_a_duplicate(curate):
    question, working = prose(1), prose(2)
    rows = [
        {"prompt": question, "completion": f"{working} so 18"},
        {"prompt": question, "completion": f"{working} so 19"},
        {"prompt": question, "completion": f"{prose(3)} so 18"},
        {"prompt": question, "completion": "The customer is entitled to the refund"},
        {"prompt": question, "completion": "The customer is not entitled to the refund"},
        {"prompt": question, "completion": f"{working} so 18", "system": "Another document"},
        {"prompt": edited(question, 5), "completion": f"{edited(working, 9)} so 18"},
        {"prompt": "?!", "completion": "a"},
        {"prompt": "...", "completion": "a"},
    ]
    assert pairs_of(curate(rows, ["fuzzy_dedup"])) == {7: 1}
    assert kept(curate(rows, [{"fuzzy_dedup": {"part": "prompt"}}])) == [1, 6, 8, 9]
    sides = [(working, prose(4)), (prose(4), working), (edited(working, 1), prose(4))]
    pairs = [{"prompt": question, "chosen": a, "rejected": b} for a, b in sides]
    assert pairs_of(curate(pairs, ["fuzzy_dedup"])) == {3: 1}


def test_many_answers_to_one_prompt_do_not_hide_a_duplicate(curate):
    replies = [prose(seed) for seed in range(200)]
    rows = [{"prompt": prose(-1), "completion": r} for r in [*replies, edited(replies[150], 7)]]
    assert pairs_of(curate(rows, ["fuzzy_dedup"])) == {201: 151}


def test_eval_overlap(curate, scratch):
    asks = [prose(seed, 25) for seed in range(4)]
    held = ["What is 6 x 7?", "Bill ann@example.com", *(TEMPLATE + ask for ask in asks)]
    tiny.write_rows(scratch / "test.jsonl", [{"question": q, "answer": "a"} for q in held])
    chats = [
        turns("what is  6 x 7? ", "42"),
        turns("What is 6 x 7?", "42", "And 6 x 8?", "48"),
        turns("What is 6 x 7", "42"),
        turns(f"Solve this: {edited(asks[0], 12)} Show your working.", "a"),
        turns("Give an example", asks[1]),
        turns("Bill ann@example.com", "Done"),
        turns("What is 6 x 8?", "48"),
        turns(TEMPLATE + prose(9, 5), "a"),
    ]
    rows = [{"messages": chat} for chat in chats]
    done = curate(rows, ["redact", {"eval_overlap": {"against": "test.jsonl"}}])
    lines = [entry.get("overlaps", {}).get("line") for entry in lineage(done)]
    assert lines == [1, 1, 1, 3, 4, 2, None, None]
    assert done.warning_codes == ["carl.curate.most_removed"]
    exact = {"eval_overlap": {"against": "test.jsonl", "threshold": None}}
    assert kept(curate(rows, [exact])) == [3, 4, 5, 7, 8]


@pytest.mark.parametrize("batch", [2, 256])
def test_semantic_duplicates(curate, encoder, monkeypatch, batch):
    monkeypatch.setattr(semantic, "BATCH_ROWS", batch)
    monkeypatch.setattr(semantic, "BLOCK_ROWS", 2)
    rows = [
        ("apple pear plum", "fruit"),
        ("cat dog fox", "fruit"),
        ("red blue green", "fruit"),
        ("green red blue", "fruit"),
        ("plum apple pear", "animal"),
        ("fox dog cat", "fruit"),
        ("big small 1", "fruit"),
        ("big small 2", "fruit"),
    ]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in rows]
    step = {"model": str(encoder)}
    assert pairs_of(curate(rows, [{"semantic_dedup": step}])) == {4: 3, 6: 2}
    assert pairs_of(curate(rows, [{"semantic_dedup": step | {"part": "prompt"}}])) == {
        4: 3,
        5: 1,
        6: 2,
    }


def test_a_missing_embedding_model_is_explained(curate):
    done = curate([{"text": "a"}], [{"semantic_dedup": {"model": "./gone"}}])
    assert (done.code, done.error["code"]) == (2, "carl.model.unavailable")


def with_modules(encoder, folder, **modules):
    shutil.copytree(encoder, folder)
    for kind, settings in modules.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode_weightedmean_tokens": True}, lambda s: torch.arange(1.0, len(s) + 1) @ s),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_embeddings_follow_the_models_own_modules(encoder, scratch, pooling, pool):
    dense = {"in_features": 64, "out_features": 8, "bias": False}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    folder = with_modules(encoder, scratch / "model", Pooling=pooling, Dense=dense)
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 8
    save_file({"linear.weight": weight}, folder / "Dense/model.safetensors")
    model, texts = transformers.AutoModel.from_pretrained(folder), ["cat", "big red old apple"]
    for text, vector in zip(texts, Encoder(str(folder), device="cpu").embed(texts), strict=True):
        states = model(torch.tensor([tiny.tokenizer().encode(text)])).last_hidden_state[0]
        total = len(states) * (len(states) + 1) / 2 if "weightedmean" in str(pooling) else 1
        expected = torch.tanh(weight @ pool(states) / total)
        assert vector == pytest.approx((expected / expected.norm()).tolist(), abs=1e-5)


def test_a_long_text_is_embedded_to_its_end(encoder, scratch):
    folder = with_modules(encoder, scratch / "model")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    texts = ["cat " * 7 + end * 21 for end in ("red ", "plum ")]
    first, second = torch.tensor(Encoder(str(folder), device="cpu").embed(texts))
    assert first @ second < 0.6


@pytest.mark.slow
def test_the_real_embedding_model_finds_paraphrases(curate):
    asks = [
        "How do I reset my password?",
        "Where can I see my invoices?",
        "How can I reset the password for my account?",
        "How do I change my username?",
        *(
            f"What is the capital of {country}?"
            for country in ["France", "Spain", "Peru", "Chad", "Cuba", "Mali", "Iran", "Laos"]
        ),
    ]
    for template in ("", TEMPLATE):
        rows = [{"prompt": template + ask, "answer": "help"} for ask in asks]
        done = curate(rows, ["semantic_dedup"])
        assert pairs_of(done) == {3: 1}
        assert len(done.json["steps"][1]["model_commit"]) == 40
