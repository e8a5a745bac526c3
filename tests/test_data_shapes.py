"""Shapes of rows, and the marks that keep a row from being learnt."""

import csv
import json
from pathlib import Path

import pytest

from carl.data.dataset import load_dataset
from carl.engine.chat import Chat
from tests.test_tokens import trained
from tests.tiny import write_rows

ASKED = {"role": "user", "content": "Q"}
ANSWERED = {"role": "assistant", "content": "A"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}
WITH_A_TOOL = {
    "messages": [
        ASKED,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        ANSWERED,
    ],
    "tools": [{"type": "function", "function": SCHEMA}],
}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def write_table(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def convert(carl, scratch):
    """Also holds that what convert writes reads back as itself."""

    def convert(rows, *flags):
        write_rows(scratch / "rows.jsonl", rows)
        done = carl("data", "convert", "rows.jsonl", *flags)
        assert done.code == 0, done.err
        (scratch / "again.jsonl").write_text(done.out)
        assert carl("data", "convert", "again.jsonl").out == done.out
        return [json.loads(line) for line in done.out.splitlines()]

    return convert


@pytest.mark.parametrize(
    ("record", "shape"),
    [
        ({"conversations": sharegpt(("human", "Q"), ("gpt", "A"))}, "sharegpt"),
        ({"messages": [{"role": "Human", "content": "Q"}, ANSWERED]}, "messages"),
        ({"messages": repr([ASKED, ANSWERED])}, "messages"),
        ({"contents": [ASKED, {"role": "model", "parts": [{"text": "A"}]}]}, "messages"),
        ({"instruction": "Q", "input": "", "output": "A", "history": []}, "alpaca"),
        (
            {"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])},
            "prompt_completion",
        ),
        ({"question": "Q", "answer": "A", "conversation": "no. 7"}, "question_answer"),
    ],
)
def test_shapes_are_detected(carl, convert, record, shape):
    assert convert([record])[0]["messages"] == [ASKED, ANSWERED]
    assert carl("data", "check", "rows.jsonl", "--json").json["shape"] == shape


@pytest.mark.parametrize(
    "record",
    [
        WITH_A_TOOL,
        {
            "conversations": sharegpt(
                ("human", "Q"),
                ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
                ("observation", "2"),
                ("gpt", "A"),
            ),
            "tools": json.dumps([SCHEMA]),
        },
        {
            "messages": [
                ASKED,
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [CALL | {"function": {"name": "add", "arguments": '{"a": 1}'}}],
                },
                {"role": "tool", "content": [{"type": "text", "text": "2"}]},
                ANSWERED,
            ],
            "tools": WITH_A_TOOL["tools"],
        },
        {
            "messages": [
                ASKED,
                {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
                {"role": "function", "content": 2},
                ANSWERED,
            ],
            "functions": [SCHEMA],
        },
    ],
)
def test_tool_calls_become_what_templates_expect(convert, record):
    assert convert([record]) == [WITH_A_TOOL]


def test_calls_and_results_among_content_parts(convert):
    use = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "2"}
    turns = [ASKED, ANSWERED | {"content": [use]}, ASKED | {"content": [result]}, ANSWERED]
    _, calls, returns, _ = convert([{"messages": turns}])[0]["messages"]
    assert calls["tool_calls"] == [CALL | {"id": "t1"}]
    assert returns == {"role": "tool", "content": "2", "tool_call_id": "t1"}


def test_alpacas_history_and_an_object_as_the_output(convert):
    people = [{"name": "Al", "role": "cook"}]
    record = {"system": "S", "history": [["Q", "A"]], "instruction": "Who?", "output": people}
    contents = [turn["content"] for turn in convert([record])[0]["messages"]]
    assert contents == ["S", "Q", "A", "Who?", json.dumps(people)]


def test_documents_may_have_details_beside_them(convert):
    assert convert([{"id": 1, "url": "u", "text": "Words"}]) == [{"text": "Words"}]


def test_a_column_that_first_appears_far_down_is_not_lost(convert):
    late = [{"instruction": "Q", "input": "more", "output": "A"}, {"prompt": "Q", "response": "A"}]
    *_, first, second = convert([{"instruction": "Q", "output": "A"}] * 1200 + late)
    assert first["messages"][0]["content"] == "Q\n\nmore"
    assert second["messages"] == [ASKED, ANSWERED]


@pytest.mark.parametrize(
    ("column", "good", "bad", "reason"),
    [
        ("label", True, False, "marked as a bad example"),
        ("Label", "TRUE", "FALSE", "marked as a bad example"),
        ("label", 1, 0, "marked as a bad example"),
        ("label", "good", "bad", "marked as a bad example"),
        ("kto_tag", True, False, "marked as a bad example"),
        ("rejected", "no", "yes", "marked as a bad example"),
        ("weight", 1, 0.0, "a weight of 0"),
        ("images", [], ["a.png"], "content that isn't text"),
        ("Image_URL", None, "a.png", "content that isn't text"),
    ],
)
@pytest.mark.parametrize("write", [write_rows, write_table])
def test_marked_rows_are_dropped_with_the_reason(carl, scratch, write, column, good, bad, reason):
    name = "rows.csv" if write is write_table else "rows.jsonl"
    for body in ({"prompt": "Q", "completion": "A"}, {"messages": [ASKED, ANSWERED]}):
        write(scratch / name, [body | {column: bad}, body | {column: good}])
        report = carl("data", "check", name, "--json").json
        assert report["dropped"] == [{"line": 1 + (write is write_table), "reason": reason}]


@pytest.mark.parametrize(
    ("pairs", "flags"),
    [
        ([("negative", 0), ("positive", 1)] * 3, []),
        ([("a", 0), ("b", 1), ("c", 2)], []),
        ([("As x", "no"), ("As y", "yes"), ("As z", "maybe")], []),
        ([("False", False), ("True", True)], []),
        ([("a", False), ("b", True)], ["--columns", "answer=label"]),
    ],
)
def test_a_class_label_is_no_verdict(convert, pairs, flags):
    rows = [{"prompt": "Q", "completion": reply, "label": label} for reply, label in pairs]
    assert len(convert(rows, *flags)) == len(rows)


def test_rows_that_are_marked_bad_dont_stop_a_run(scratch):
    rows = [{"prompt": "Q", "completion": f"A{n}", "label": n < 2} for n in range(5)]
    write_rows(scratch / "rows.jsonl", rows)
    assert len(load_dataset(str(scratch / "rows.jsonl"), {}, lambda: None).rows) == 2


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": "0"}, {"weight": False}, {"train": False}, {"masked": True}]
)
def test_a_turn_with_no_weight_is_neither_learnt_nor_an_answer(scratch, tiny_model, mark):
    bad, good = ANSWERED | {"content": "animal"} | mark, ANSWERED | {"content": "colour"}
    conversations = [[ASKED, bad, ASKED, good], [ASKED, good, ASKED, bad], [ASKED, bad]]
    write_rows(scratch / "rows.jsonl", [{"messages": turns} for turns in conversations])
    dataset = load_dataset(str(scratch / "rows.jsonl"), {}, lambda: None)
    chat = Chat(tiny_model())
    assert [trained(chat.examples(row.messages)) for row in dataset.rows] == [["colour <end>"]] * 2
    assert [row.gold for row in dataset.rows] == ["colour", None]
    assert dataset.describe_drops() == "1 for a weight of 0 (line 3)"


@pytest.mark.parametrize(
    "turn",
    [
        {"content": [{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": "a.png"}]},
        {"content": [{"type": "image", "text": ""}, {"type": "text", "text": "Q"}]},
        {"content": {"type": "image_url", "image_url": {"url": "a.png"}}},
        {"images": ["a.png"]},
    ],
)
def test_a_picture_inside_a_message(carl, scratch, turn):
    write_rows(scratch / "rows.jsonl", [{"messages": [ASKED | turn, ANSWERED]}])
    done = carl("data", "check", "rows.jsonl", "--json")
    assert done.code == 2
    assert done.json["dropped"] == [{"line": 1, "reason": "content that isn't text"}]


def test_a_reply_under_an_unknown_key_is_not_learnt_as_an_empty_one(carl, scratch):
    turns = [ASKED, {"role": "assistant", "words": "A"}, ASKED, ANSWERED]
    write_rows(scratch / "rows.jsonl", [{"messages": turns}])
    assert "a message with no content" in carl("data", "convert", "rows.jsonl").err


def test_ids_are_those_that_stored_runs_hold(scratch):
    rows = [
        {"question": "Q ", "answer": "So 4.\r\n#### 4", "system": "S", "input": "I"},
        {"question": [ASKED, ANSWERED, ASKED], "answer": 1.5},
        {"question": "Q", "answer": {"b": [1, "é"], "a": None}},
    ]
    chats = [WITH_A_TOOL, {"messages": [ASKED | {"name": "Al"}, ANSWERED | {"weight": 1}]}]
    found = []
    for some in (rows, chats):
        write_rows(scratch / "rows.jsonl", some)
        dataset = load_dataset(str(scratch / "rows.jsonl"), {}, lambda: None)
        found += [dataset.sha256[:8], *(f"{r.id} {r.prompt_key[:8]}" for r in dataset.rows)]
    assert found == [
        "870f0973",
        "4dd5cb9f0e6052ae 14dd7594",
        "ec1ca9806f0b7186 224f4abd",
        "76d14f3dd0c5e4b4 ecdcb213",
        "1cecc1da",
        "035414489ca6a676 407c7b7a",
        "034a95c39729e1a7 ecdcb213",
    ]
