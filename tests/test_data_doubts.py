"""Files that read cleanly, but could be taken for something else."""

import json

import pytest

from tests import tiny
from tests.test_data_shapes import write_table

QUICK = ("train", "--dry-run", "--no-estimate", "--json")
ASKED = {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    ("extra", "says"),
    [
        (lambda at: {"choices": ["cat", "dog"]}, "--columns input=choices"),
        (lambda at: {"question": "Which?"}, "--columns input=question"),
        (lambda at: {"split": ["train", "test"][at % 2]}, "(test, train)"),
        (lambda at: {"answer": ["cat", "fox"]}, "holds lists"),
        (lambda at: {"answer": "#N/A"} if at == 4 else {}, "on line 5"),
        (lambda at: {"answer": ["cat", "dog"][at % 2], "label": at % 2}, "hold classes"),
        (lambda at: {"question": "sort this", "id": at, "split": "train"}, None),
    ],
)
def test_every_command_warns(carl, project, scratch, extra, says):
    rows = [row | extra(at) for at, row in enumerate(tiny.sorting_rows(60))]
    tiny.write_rows(scratch / "train.jsonl", rows)
    for found in (carl("data", "check", "train.jsonl", "--json"), carl(*QUICK)):
        assert found.warning_codes == ["carl.data.doubtful"] * bool(says)
    said = carl("data", "convert", "train.jsonl").err
    assert says in said if says else said == ""


def test_a_stray_label_hides_no_bad_example_and_a_bare_label_is_no_verdict(carl, scratch):
    labels = ["good", "bad"] * 4 + ["unsure"]
    rows = [{"prompt": "Q", "completion": f"A{n}", "label": x} for n, x in enumerate(labels)]
    tiny.write_rows(scratch / "a.jsonl", rows)
    assert carl("data", "check", "a.jsonl", "--json").json["kept"] == 5
    tiny.write_rows(scratch / "b.jsonl", [{"question": "Q", "label": x} for x in ("yes", "no")])
    converted = carl("data", "convert", "b.jsonl", "--json")
    assert (len(converted.json), "If one of label" in converted.err) == (2, True)


def test_conversations_as_numpy_prints_them(carl, scratch):
    def side(reply):
        answered = {"role": "assistant", "content": reply}
        return f"[{ASKED!r}\n {answered!r}]"

    pair = {"chosen": side("a\n {b"), "rejected": side("c")}
    write_table(scratch / "a.csv", [pair, pair | {"chosen": side("a")[:-9]}])
    converted = carl("data", "convert", "a.csv", "--json")
    assert converted.json == [{"messages": [ASKED], "chosen": "a\n {b", "rejected": "c"}]
    assert "can't be read" in converted.err


def test_a_conversation_that_ends_with_the_user_still_teaches_its_replies(carl, project, scratch):
    def conversation(row):
        turns = [("user", row["prompt"]), ("assistant", row["answer"]), ("user", "Hello")]
        return {"messages": [{"role": role, "content": words} for role, words in turns]}

    tiny.write_rows(scratch / "train.jsonl", map(conversation, tiny.sorting_rows(60)))
    run = carl("train", "--json", "--set", "training.steps=1")
    assert (run.json["method"], run.history[0]["trained_tokens"]) == ("sft", 8 * 2)
    assert (run.json["gate"]["scorer"], run.json["gate"]["n"]) == ("loss", 12)


def test_the_eval_file_may_have_other_columns(carl, project, scratch):
    rows = tiny.sorting_rows(220)[200:]
    write_table(scratch / "old.csv", [{"queue": r["answer"], "message": r["prompt"]} for r in rows])
    project(data={"eval": "old.csv"}, training={"steps": 1})
    hint = carl(*QUICK).error["hint"]
    assert "prompt=message,answer=queue" in hint
    assert "data.eval_columns" in hint
    own = {"prompt": "message", "answer": "queue"}
    project(data={"eval": "old.csv", "eval_columns": own}, training={"steps": 1})
    assert carl("data", "check", "--json").json["eval"]["kept"] == 20
    assert carl("train", "--json").json["gate"]["n"] == 20
    assert carl("eval", "run", "last", "--json").json["n"] == 20


def test_named_columns_are_looked_for_inside_a_wrapper(carl, scratch):
    wrapped = {"instruction": "Translate", "examples": [{"input": "q", "output": "a"}] * 2}
    (scratch / "a.json").write_text(json.dumps(wrapped))
    named = ("--columns", "prompt=input,answer=output")
    assert len(carl("data", "convert", "a.json", *named, "--json").json) == 2
