"""`log_loss` and `bits_per_character`, against sums done by hand and a plain forward pass."""

import json
import math
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from pytest import approx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from carl.data.rows import Row
from carl.evals import labels
from carl.evals.evaluate import Result
from carl.evals.gate import Rules, judge
from tests import tiny
from tests.test_data_keys import BREAKS, chat, train, write

METRICS = ("brier", "roc_auc", "label_accuracy")


def evaluate(carl, model, rows, scorer):
    return carl(
        "eval", "run", model, "--data", write("r.jsonl", rows), "--scorer", scorer, "--json"
    )


def plain_logprob(folder, given, predicted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    head, tail = (tokenizer.encode(text, add_special_tokens=False) for text in (given, predicted))
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        table = model(torch.tensor([head + tail])).logits[0].log_softmax(-1)
    return sum(table[len(head) - 1 + at, token].item() for at, token in enumerate(tail))


def reply_logprob(folder, prompt, reply):
    return plain_logprob(folder, f"<s> <user> {prompt} <end> <assistant>", f"{reply} <end>")


def test_two_labels_by_hand():
    given = [(0.1, "no"), (0.4, "no"), (0.4, "yes"), (0.8, "yes"), (0.5, "yes")]
    found = labels.metrics([({"yes": p, "no": 1 - p}, gold) for p, gold in given], pairs=False)
    brier = (0.01 + 0.16 + 0.36 + 0.04 + 0.25) / 5
    assert found == approx({"brier": brier, "roc_auc": 5.5 / 6, "label_accuracy": 3.5 / 5})


def test_three_labels_by_hand():
    given = [(0.7, 0.2, 0.1, "a"), (0.2, 0.5, 0.3, "a"), (0.3, 0.4, 0.3, "b"), (0.5, 0.2, 0.3, "c")]
    forecasts = [({"a": a, "b": b, "c": c}, gold) for a, b, c, gold in given]
    expected = [(0.14 + 0.98 + 0.54 + 0.78) / 4, (2 / 4 + 2 / 3 + 2 / 3) / 3, 0.5]
    assert list(labels.metrics(forecasts, pairs=False).values()) == approx(expected)


def test_pairs_count_in_both_orders():
    forecasts = [({"chosen": p, "rejected": 1 - p}, "chosen") for p in (0.875, 0.75, 0.25)]
    # Against 0.125, 0.25 and 0.75, they beat 3, 2.5 and 1.5.
    expected = [(0.125**2 + 0.25**2 + 0.75**2) / 3, 7 / 9, 2 / 3]
    assert list(labels.metrics(forecasts, pairs=True).values()) == approx(expected)


def test_very_unlikely_labels_keep_their_odds():
    found = labels.surprises({"a": -2000.0, "b": -2050.0})
    assert found == approx({"a": math.exp(-50), "b": 50}, rel=1e-9, abs=0)


def test_labels_are_told_apart_as_exact_does():
    answers = ["Yes", "yes.", "Yes", "<think>Hm.</think> NO", None, "."]
    for order in (answers, answers[::-1]):
        found = labels.Labels.of([Row(1, answer=each) for each in order])
        assert found.spellings == {"no": "NO", "yes": "Yes"}


def test_log_loss_is_that_of_a_plain_forward_pass(carl, tiny_model):
    spelt = ["fruit", "fruit big", "animal"]
    golds = zip(tiny.FILLERS, [*spelt, "Fruit.", "fruit"], strict=False)
    rows = [{"prompt": f"sort {word}", "answer": gold} for word, gold in golds]
    result = evaluate(carl, tiny_model(), rows, "log_loss")
    lines = result.lines("eval_candidate.jsonl")
    for row, line, gold in zip(rows, lines, [*spelt, "fruit", "fruit"], strict=True):
        odds = {it: math.exp(reply_logprob(tiny_model(), row["prompt"], it)) for it in spelt}
        expected = {label: each / sum(odds.values()) for label, each in odds.items()}
        assert line["probabilities"] == approx(expected, rel=1e-4)
        assert (line["label"], line["score"]) == (gold, approx(-math.log(expected[gold]), abs=1e-4))
    summary = labels.metrics([(it["probabilities"], it["label"]) for it in lines], pairs=False)
    assert {key: result.json["evaluation"][key] for key in METRICS} == approx(summary)
    assert result.json["higher_is_better"] is False
    assert f"ROC AUC: {summary['roc_auc']:.3f}" in carl("run", "show", "last").out

    fewer = evaluate(carl, tiny_model(), rows[:2], "log_loss").json["run_id"]
    refusal = carl("eval", "compare", result.json["run_id"], fewer, "--common", "--json").error
    assert "different labels" in refusal["message"]


def test_a_pair_has_its_own_two_choices(carl, tiny_model):
    rows = [{"prompt": word, "chosen": f"{word} cat", "rejected": "red"} for word in ("one", "two")]
    lines = evaluate(carl, tiny_model(), rows, "log_loss").lines("eval_candidate.jsonl")
    for row, line in zip(rows, lines, strict=True):
        good, bad = (reply_logprob(tiny_model(), row["prompt"], row[s]) for s in list(row)[1:])
        assert line["score"] == approx(math.log1p(math.exp(bad - good)), abs=1e-4)
        assert list(line["probabilities"]) == ["chosen", "rejected"]


@pytest.mark.parametrize("count", [1, 65])
def test_too_few_or_too_many_labels_stop_before_the_model_loads(carl, project, monkeypatch, count):
    monkeypatch.setattr("carl.engine.policy.load_model", lambda *_: pytest.fail("It was loaded."))
    write("test.jsonl", [{"prompt": f"sort {n}", "answer": f"a{n % count}"} for n in range(70)])
    error = train(carl, "data.eval=test.jsonl", "eval.scorer=log_loss").error
    assert error["code"] == "carl.eval.labels"
    assert f"test rows of test.jsonl have {count}." in error["message"]


def test_rows_that_cannot_be_scored_are_left_out(carl, tiny_model):
    rows = [
        chat("one", "cat"),
        chat("two", "big " * 20),
        chat("old " * 495, "cat"),
        chat("six", "."),
    ]
    result = evaluate(carl, tiny_model(), rows, "log_loss")
    (warning,) = result.json["warnings"]
    assert result.json["n"] == 2
    assert "1 for no label" in warning["message"]
    assert "1 for a prompt and a label over the model's 512 tokens" in warning["message"]
    error = evaluate(carl, tiny_model(), [{"text": "one two"}], "log_loss").error
    assert "no label" in error["message"]


def test_learning_only_how_common_labels_are_is_hollow():
    def results(sure):
        both = {"a": {"a": sure, "b": 1 - sure}, "b": {"a": 1 - sure, "b": sure}}
        seen = {"completion": "", "phi": 1, "score": -math.log(sure)}
        golds = "aaab" * 10
        return [Result("", 1, answer=g, label=g, probabilities=both[g], **seen) for g in golds]

    def hollow(sure):
        reasons = judge(results(0.1), results(sure), Rules("metric", False))["reasons"]
        return [reason for reason in reasons if "guessing" in reason]

    assert "0.693 does not beat guessing by how common each label is (0.562)" in hollow(0.5)[0]
    assert hollow(0.6) == []


def by_letters(folder):
    """A model that reads one byte at a time, and puts no BOS before a document."""
    pieces = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny.save_model(folder, vocab_size=len(pieces))
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=tiny.SPECIAL[3:],
        chat_template=tiny.CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def test_bits_are_those_of_a_plain_pass_and_compare_across_tokenizers(carl, tiny_model, scratch):
    rows = [chat("one", "big cat"), chat("two", "pear", "six", "old café")]
    words, letters = (
        evaluate(carl, model, rows, "bits_per_character")
        for model in (tiny_model(), by_letters(scratch / "letters"))
    )
    nats = -reply_logprob(tiny_model(), "one", "big cat")
    assert words.lines("eval_candidate.jsonl")[0]["score"] == approx(nats / math.log(2) / 7, 1e-4)
    for result in (words, letters):
        assert [line["characters"] for line in result.lines("eval_candidate.jsonl")] == [7, 12]
        assert [result.json[key] for key in METRICS] == [None] * 3
    found = carl("eval", "compare", words.json["run_id"], letters.json["run_id"], "--json").json
    assert found["gain"] == approx(words.json["mean"] - letters.json["mean"])


def test_bits_count_only_the_text_that_is_predicted(carl, scratch):
    model, rows = by_letters(scratch / "letters"), [{"text": "a café"}, {"text": "ab" * 400}]
    result = evaluate(carl, model, [*rows, {"text": "a"}], "bits_per_character")
    short, long = result.lines("eval_candidate.jsonl")
    assert (short["characters"], long["characters"]) == (5, 511)
    assert short["score"] == approx(-plain_logprob(model, "a", " café</s>") / math.log(2) / 5, 1e-4)
    assert "1 for no text to predict" in result.json["warnings"][0]["message"]


@pytest.mark.parametrize("scorer", ["log_loss", "bits_per_character"])
def test_training_keeps_the_lowest_and_the_gate_sees_a_fall(carl, project, scorer):
    steps = {"steps": 40, "learning_rate": 1e-2, "eval_every": 20, "keep_best": True}
    retain = {"data": "test.jsonl", "scorer": scorer}
    project(training=steps, eval={"scorer": scorer, "gate": "metric", "retain": retain})
    result = carl("train", "--json")
    gate, checks = result.json["gate"], result.lines("validation_history.jsonl")
    lowest = min(checks, key=lambda check: check["score"])
    assert result.json["stages"][0]["kept_step"] == lowest["step"] > 0
    assert (gate["passed"], gate["retain"]["verdict"]) == (True, "better")
    assert gate["gain"] == approx(gate["baseline"] - gate["candidate"])
    shown = carl("run", "show", "last").out
    assert ("Brier score" in shown, "in a short trial" in shown) == (scorer == "log_loss", True)
    if scorer == "log_loss":
        assert gate["after"]["roc_auc"] > max(0.9, gate["before"]["roc_auc"])
    assert carl("eval", "run", "last", "--json").json["mean"] == approx(gate["candidate"], 1e-4)


@pytest.mark.parametrize("scorer", ["log_loss", "bits_per_character"])
def test_a_rise_stops_training_early(carl, project, scorer):
    wrong = {"fruit": "animal", "animal": "colour", "colour": "fruit"}
    rows = tiny.sorting_rows(260)[200:]
    write("dev.jsonl", [row | {"answer": f"{wrong[row['answer']]} old old"} for row in rows])
    steps = {"steps": 200, "learning_rate": 1e-2, "eval_every": 10, "early_stopping": 2}
    project(data={"dev": "dev.jsonl"}, training=steps, eval={"scorer": scorer, "gate": "none"})
    result = carl("train", "--json")
    *_, best, worse, worse_again = (it["score"] for it in result.lines("validation_history.jsonl"))
    assert result.json["stages"][0]["stopped_by"] == "early_stopping"
    assert best < min(worse, worse_again)


def test_dpo_by_log_loss(carl, project):
    rows = tiny.sorting_rows(100)
    write(
        "train.jsonl", [{"prompt": r["prompt"], "chosen": "fruit", "rejected": "red"} for r in rows]
    )
    result = train(carl, "eval.scorer=log_loss", "training.learning_rate=1e-2", "training.steps=5")
    chosen = [line["probabilities"]["chosen"] for line in result.lines("eval_candidate.jsonl")]
    assert result.json["gate"]["improved"] == 20
    assert result.json["gate"]["gain"] > 0
    assert result.json["gate"]["after"]["brier"] == approx(fmean((1 - p) ** 2 for p in chosen))


def test_grpo_under_log_loss_is_rewarded_by_the_labels(carl, project):
    found = train(carl, "eval.scorer=log_loss", "training.method=grpo", flags=["--dry-run"]).json
    assert found["config"]["training"]["rewards"] == ["exact"]
    assert found["estimate"]["eval_seconds"] > 0


def test_a_run_stored_without_the_new_keys_resumes_and_shows(carl, project, monkeypatch):
    Path("r.py").write_text(BREAKS)
    monkeypatch.setenv("BREAK", "1")
    train(carl, "training.method=grpo", "training.rewards=r.py:f", "eval.scorer=loss")
    monkeypatch.delenv("BREAK")
    stopped = carl("run", "show", "last", "--json")
    folder, new = Path(stopped.json["run_dir"]), ("characters", "probabilities", "label")
    lines = stopped.lines("eval_baseline.jsonl")
    write(folder / "eval_baseline.jsonl", [{k: it[k] for k in it if k not in new} for it in lines])
    assert carl("train", "--resume", "last", "--json").json["gate"]["n"] == 40

    record = json.loads((folder / "run.json").read_text())
    for when in ("before", "after"):
        assert [record["gate"][when].pop(key) for key in METRICS] == [None] * 3
    (folder / "run.json").write_text(json.dumps(record))
    assert "Held-out loss, 40 rows" in carl("run", "show", "last").out
