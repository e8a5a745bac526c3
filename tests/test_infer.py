"""`carl infer`."""

import io
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import carl as api
from carl.engine.paths import TreePath
from tests import tiny


def test_a_run_answers_as_it_did_in_its_evaluation(carl, project, monkeypatch):
    project(
        data={"eval": "test.jsonl"},
        preprocessing={"system_prompt": "think"},
        training={"steps": 20, "learning_rate": 1e-2},
    )
    run = carl("train", "--json")
    prompt, (before, *_) = tiny.sorting_rows(260)[200]["prompt"], run.lines("eval_baseline.jsonl")
    after = run.lines("eval_candidate.jsonl")[0]
    assert carl("infer", "last", prompt).out == after["completion"] + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(prompt + "\n"))
    piped = carl("infer", "last", "-", "--json").json
    assert (piped["phi"], piped["stopped"]) == (pytest.approx(after["phi"], abs=1e-4), True)
    bare = carl("infer", "last", prompt, "--system-prompt", "", "--json").json
    assert bare["phi"] != pytest.approx(after["phi"], abs=1e-4)
    limit = ("--max-new-tokens", 7)
    assert carl("infer", "last", prompt, "--before", *limit).out == before["completion"] + "\n"


def test_a_run_is_asked_as_its_data_asked_it(carl, project, scratch):
    def phi(*flags):
        return carl("infer", "last", "sort this cat", "--json", *flags).json["phi"]

    project(training={"steps": 1}, eval={"gate": "none"})
    rows = tiny.sorting_rows(10)
    tiny.write_rows(scratch / "train.jsonl", [row | {"system": "think"} for row in rows])
    carl("train")
    assert phi() == phi("--system-prompt", "think") != phi("--system-prompt", "")
    assert carl("export", "last", "--no-verify", "--json").json["system_prompt"] == "think"
    tiny.write_rows(scratch / "train.jsonl", [{"text": row["prompt"]} for row in rows])
    carl("train")
    assert phi() == phi("--raw")


def test_tokens_are_shown_while_the_model_is_still_working(tiny_model, monkeypatch):
    order, run = [], TreePath._run
    monkeypatch.setattr(TreePath, "_run", lambda *given: order.append("m") or run(*given))
    asked = {"model": tiny_model(), "prompt": "cat", "max_new_tokens": 6}
    api.call("infer", **asked, on_event=lambda event: order.append("t"))
    assert "tmt" in "".join(order)


def test_phi_is_a_colour_or_else_a_number(carl, tiny_model, monkeypatch):
    asked = ("infer", tiny_model(), "cat", "--max-new-tokens", 4, "--phi")
    tokens = [token for token in carl(*asked, "--json").json["tokens"] if token["text"]]
    plain = carl(*asked)
    assert plain.out == "".join(f"{t['text']}[{t['phi']:.2f}]" for t in tokens) + "\n"
    assert "Cut off after 4 tokens" in plain.err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert re.findall(r"\x1b\[1;31m(.*?)\x1b\[0m", carl(*asked).out) == [t["text"] for t in tokens]


def test_split_characters_arrive_whole_and_escapes_stay_text(carl, tmp_path):
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    model = tiny.save_model(tmp_path / "m", vocab_size=len(alphabet), eos_token_id=0)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(model)
    (tmp_path / "m" / "chat_template.jinja").unlink()
    asked = ("infer", model, "é", "--temperature", 5, "--max-new-tokens", 200, "--seed", 1)
    found = carl(*asked, "--json").json
    assert "".join(token["text"] for token in found["tokens"]) == found["completion"]
    assert re.search("[\x80-\u07ff]", found["completion"])
    assert re.search("[\x00-\x08\x0b-\x1f]", found["completion"])
    assert not re.search("[\x00-\x08\x0b-\x1f]", carl(*asked).out)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([" "], "empty"),
        (["cat " * 600], "fewer than 512"),
        (["cat", "--temperature", "-1"], "--temperature"),
        (["cat", "--before"], "needs a run"),
    ],
)
def test_mistakes(carl, tiny_model, words, says):
    refused = carl("infer", tiny_model(), *words, "--json")
    assert (refused.code, says in refused.error["message"]) == (2, True)
