import json
import random

import pytest

from carl.data.dataset import load_dataset
from carl.data.splits import split_off, without_overlap
from carl.engine.chat import Chat
from carl.evals.measures import scorer_for
from carl_core.errors import InputError
from tests.test_tokens import CONVERSATION, trained

ASKED = {"role": "user", "content": "Q"}
ANSWERED = {"role": "assistant", "content": "A"}


@pytest.fixture
def load(scratch):
    def load(content, name="rows.jsonl", **columns):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (scratch / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(str(scratch / name), columns, lambda: None)

    return load


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "completion": "A"},
        {" Question ": "Q", "Answer": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
        {"messages": [ASKED, ANSWERED]},
        {"messages": json.dumps([ASKED, ANSWERED])},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWERED]},
    ],
)
def test_shapes(load, record):
    assert load([record]).rows[0].messages == [ASKED, ANSWERED]


def test_a_worked_solution_is_trained_on_and_its_end_is_scored(load):
    solutions = ["2 + 2 = 4\n#### 1,004", "Some text\n#### Summary"]
    number, prose = load([{"question": "Q", "answer": text} for text in solutions]).rows
    assert (number.reply, number.gold, prose.gold) == (solutions[0], "1,004", solutions[1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,answer\nNone,007\nNA,1.50\n"),
        ("a.csv", "\ufeff\r\nprompt;answer\r\nNone;007\r\n;\r\nNA;1.50\r\n"),
        ("a.csv", 'prompt, answer\nNone, 007\nNA, "1.50"\n'),
        ("a.tsv", "prompt\tanswer\nNone\t007\nNA\t1.50".encode("utf-16")),
        ("a.json", '{"prompt": "None", "answer": "007"}\n{"prompt": "NA", "answer": 1.50}'),
        ("a.jsonl", '[{"prompt": "None", "answer": "007"},\n{"prompt": "NA", "answer": 1.50}]'),
    ],
)
def test_values_stay_as_written(load, name, content):
    found = [(row.prompt[0]["content"], row.gold) for row in load(content, name).rows]
    assert found == [("None", "007"), ("NA", "1.50")]


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('"Great" movie\ta\nfine\tb\n', ['"Great" movie', "fine"]),
        ('"open\ta\nfine\tb\nshut"\tc\n', ['"open', "fine", 'shut"']),
        ('"two\nlines ""q"""\ta\n', ['two\nlines "q"']),
    ],
)
def test_quotes_in_tab_separated_files(load, content, prompts):
    rows = load("prompt\tanswer\n" + content, "a.tsv").rows
    assert [row.prompt[0]["content"] for row in rows] == prompts


def test_naming_some_columns_keeps_the_others_and_null_turns_one_off(load):
    record = {"task": "Translate", "input": "cat", "out": "chat", "tools": "a hammer"}
    dataset = load([record], prompt="task", answer="out", tools=None)
    assert dataset.columns == {"prompt": "task", "answer": "out", "input": "input"}
    assert dataset.rows[0].prompt == [{"role": "user", "content": "Translate\n\ncat"}]


def test_a_held_out_turn_inside_a_longer_training_conversation_is_overlap(load):
    longer = load([{"messages": CONVERSATION}]).rows
    assert without_overlap(load([{"messages": CONVERSATION[:2]}]), longer, "it").rows == []


def test_examples_inside_a_prompt_are_not_trained_on(load, tiny_model):
    (row,) = load([{"prompt": CONVERSATION[:3], "completion": "colour"}]).rows
    assert trained(Chat(tiny_model()).examples(row.messages)) == ["colour <end>"]


def test_drops_are_counted_with_their_lines(load):
    good = json.dumps({"prompt": "Q", "completion": "A"}) + "\n"
    bad = ['{"prompt": \n', "[1]\n", '{"prompt": ""}\n', good.replace("}", ', "label": false}')]
    dataset = load(good * 20 + "".join(bad))
    assert len(dataset.rows) == 20
    assert [(drop.line, drop.reason) for drop in dataset.dropped] == [
        (21, "not valid JSON"),
        (22, "not a JSON object"),
        (23, "no prompt"),
        (24, "marked as a bad example"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\na,b\n", "--columns prompt=text,answer=label"),
        ("a.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', "line 3"),
        ("a.csv", "prompt,answer\na,b,c\n", "more cells"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", b"prompt,answer\ncaf\xe9,b\n", "UTF-8"),
        ("a.json", '[{"prompt": "a"},\n{"prompt"}]', "line 2"),
        pytest.param("a.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}", "64 levels", id="deep"),
        pytest.param("a.jsonl", '{"a":"' + "x" * (17 << 20) + '"}', "16 MiB", id="large"),
        ("a.pdf", "", "ends in .csv"),
    ],
)
def test_unusable_files_say_why(load, name, content, says):
    with pytest.raises(InputError) as caught:
        load(content, name)
    assert says in f"{caught.value.message} {caught.value.hint}"


def test_splits_go_by_normalised_prompt_whatever_the_order(load):
    rows = [{"prompt": f"What is {n} x 7?", "answer": "a"} for n in range(50)]
    rows += [{"prompt": f"what is  {n} x 7? ", "answer": "b"} for n in range(50)]
    train, test = split_off(load(rows), 0.2, 500)
    assert (len(train.rows), len(test.rows)) == (80, 20)
    numbers = [{row.prompt[0]["content"].split()[2] for row in part.rows} for part in (train, test)]
    assert not numbers[0] & numbers[1]
    _, again = split_off(load(random.Random(0).sample(rows, 100)), 0.2, 500)
    assert {row.id for row in again.rows} == {row.id for row in test.rows}


@pytest.mark.parametrize(
    ("answer", "scorer"),
    [
        ("billing", "exact"),
        ("$1,200.50", "numeric"),
        ("So it is 4.\n#### 4", "numeric"),
        ("a " * 9, "loss"),
    ],
)
def test_the_scorer_follows_from_the_answers(load, answer, scorer):
    assert scorer_for(load([{"prompt": "Q", "answer": answer}]).rows) == scorer
