"""Preference pairs, in the forms that published datasets have."""

import json

import pytest

from carl.data.dataset import RowStream
from carl.data.rows import Drop


def user(content):
    return {"role": "user", "content": content}


def reply(content):
    return {"role": "assistant", "content": content}


SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, GO, GO_NOW = user("Well?"), reply("Go"), reply("Go now")
EARLIER = [user("Hi"), reply("Hello"), ASKED]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"


@pytest.fixture
def read(scratch):
    def read(record, **columns):
        (scratch / "pairs.jsonl").write_text(json.dumps(record))
        (row,) = RowStream(str(scratch / "pairs.jsonl"), columns)
        return row

    return read


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Well?", "chosen": "Go", "rejected": "Go now"}, [ASKED]),
        ({"prompt": EARLIER, "chosen": [GO], "rejected": [GO_NOW]}, EARLIER),
        ({"chosen": [*EARLIER, GO], "rejected": [*EARLIER, GO_NOW]}, EARLIER),
        ({"chosen": json.dumps([ASKED, GO]), "rejected": repr([ASKED, GO_NOW])}, [ASKED]),
        ({"chosen": f"{HH} Go", "rejected": f"{HH} Go now"}, EARLIER),
        ({"prompt": HH, "response": " Go", "chosen": " Go", "rejected": " Go now"}, EARLIER),
        (
            {
                "prompt": "Well?",
                "chosen": [ASKED, GO],
                "rejected": [ASKED, GO_NOW],
                "messages": [ASKED, GO],
                "score_chosen": 8.0,
            },
            [ASKED],
        ),
        (
            {"system": "Be brief.", "question": "Well?", "chosen": "Go", "rejected": "Go now"},
            [SYSTEM, ASKED],
        ),
        (
            {
                "conversations": [{"from": "human", "value": "Well?"}],
                "chosen": {"from": "gpt", "value": "Go"},
                "rejected": {"from": "gpt", "value": "Go now"},
            },
            [ASKED],
        ),
        (
            {
                "input": {"messages": [SYSTEM, ASKED], "tools": []},
                "preferred_output": [GO],
                "non_preferred_output": [GO_NOW],
            },
            [SYSTEM, ASKED],
        ),
    ],
)
def test_pairs_part_between_messages_and_read_back(read, record, prompt):
    row = read(record)
    assert (row.prompt, row.chosen, row.rejected, row.reply) == (prompt, [GO], [GO_NOW], None)
    assert row.canonical() == {"messages": prompt, "chosen": "Go", "rejected": "Go now"}
    assert read(row.canonical()).id == row.id


def test_sides_may_go_on_for_several_turns(read):
    longer = [GO_NOW, user("Why?"), reply("It is late")]
    row = read({"chosen": [ASKED, *longer], "rejected": [ASKED, GO]})
    assert (row.prompt, row.chosen, row.rejected) == ([ASKED], longer, [GO])
    assert read(row.canonical()).id == row.id


def test_a_reply_column_can_be_the_chosen_side(read):
    row = read({"prompt": "Well?", "response": "Go", "worse": "Go now"}, rejected="worse")
    assert (row.messages, row.chosen, row.rejected) == ([ASKED], [GO], [GO_NOW])


def test_sft_learns_only_the_chosen_reply(read):
    taught = read({"chosen": [*EARLIER, GO], "rejected": [*EARLIER, GO_NOW]}).taught
    learnt = [m for m in taught.messages if m["role"] == "assistant" and m.get("weight") != 0]
    assert learnt == [GO]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "Well?", "chosen": "Go", "rejected": "Go "}, "are the same"),
        ({"chosen": [ASKED, GO], "rejected": [ASKED, GO]}, "are the same"),
        ({"chosen": [ASKED, GO], "rejected": [user("Well? Now?"), GO_NOW]}, "different prompts"),
        ({"chosen": [*EARLIER, GO], "rejected": [*EARLIER[:2], user("So?"), GO]}, "different"),
        ({"chosen": "The sky is blue", "rejected": "The sky is green"}, "no prompt"),
        ({"prompt": "Well?", "chosen": "Go", "rejected": ""}, "no rejected"),
        ({"chosen": [ASKED, GO], "rejected": [ASKED]}, "doesn't end with a reply"),
        ({"chosen": f"{HH} Go", "rejected": HH}, "an empty reply"),
        ({"prompt": "Well?", "chosen": [GO | {"weight": 0}], "rejected": "No"}, "weight of 0"),
    ],
)
def test_what_is_no_pair_is_dropped(read, record, reason):
    drop = read(record)
    assert isinstance(drop, Drop)
    assert reason in drop.reason
