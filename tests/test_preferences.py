"""KTO and ORPO, as far as the plan: which rows each gets, and who may train them."""

import csv

import pytest

from carl.evals.lineage import seen_by
from carl.runtime.operation import Context
from carl.train import launch
from carl.train.backends.backend import Availability
from carl.train.backends.trl import batches
from carl.train.backends.trl.backend import Trl
from carl.train.config import load_config
from carl.train.planning import make_plan
from carl_core.errors import InputError
from tests import tiny
from tests.test_dpo import PADDING, pairs

WORDS = [*tiny.VOCABULARY]


def labelled(count):
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs(count)
        for side in ("chosen", "rejected")
    ]


def plan_of(folder):
    return make_plan(load_config(folder / "carl.yaml", [], folder), Context())


@pytest.fixture
def planned(project, scratch):
    def plan(rows, data=None, **training):
        tiny.write_rows(scratch / "train.jsonl", rows)
        project(data=data or {}, training={"backend": "trl", "method": "kto"} | training)
        return plan_of(scratch)

    return plan


def trained_on(sequence):
    return " ".join(WORDS[label] for label in sequence["labels"] if label >= 0)


def judged(plan, index=0):
    """An epoch's replies, each as its prompt, its trained tokens and whether it is good."""
    items = (item for batch in batches.of_stage(plan, index) for item in batch["items"])
    return sorted(
        (" ".join(WORDS[token] for token in item["input_ids"][2:7]), trained_on(item), item["good"])
        for item in items
    )


@pytest.mark.parametrize("method", ["kto", "orpo"])
def test_our_own_engine_refuses_them_and_names_the_backend(carl, project, scratch, method):
    tiny.write_rows(scratch / "train.jsonl", pairs(20))
    done = carl("train", "--method", method, "--json")
    assert (done.code, done.error["code"]) == (2, "carl.config.unsupported")
    assert "--backend trl" in done.error["hint"]
    assert not (scratch / ".carl" / "runs").exists()


def test_kto_gets_the_same_replies_from_labels_pairs_and_a_spreadsheet(planned, scratch):
    plan = planned(rows := labelled(20))
    held = {row.prompt[0]["content"] for row in plan.sets["test"].rows}
    wanted = sorted(
        (row["prompt"], f"{row['completion']} <end>", row["label"])
        for row in rows
        if row["prompt"] not in held
    )
    assert (judged(plan), len(wanted), plan.config.eval.scorer) == (wanted, 32, "exact")
    assert not plan.sets["train"].dropped
    assert all(row.reply and not row.rejected for row in plan.sets["test"].rows)
    paired = planned(pairs(20))
    assert judged(paired) == wanted
    with (scratch / "rows.csv").open("w", newline="") as file:
        lines = ([row["prompt"], row["completion"], ["No", "Yes"][row["label"]]] for row in rows)
        csv.writer(file, delimiter=";").writerows([["Question", "Response", "Thumbs_up"], *lines])
    assert judged(planned([], {"train": "rows.csv"})) == wanted


def test_only_a_conversations_last_reply_is_judged(planned):
    def talk(row):
        texts = [row["prompt"], "Hello", "think", row["completion"]]
        turns = zip(["user", "assistant"] * 2, texts, strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        return {"messages": messages, "kto_tag": row["label"]}

    assert judged(planned([*map(talk, labelled(20))], {"eval": "test.jsonl"})) == judged(
        planned(labelled(20), {"eval": "test.jsonl"})
    )


def test_no_other_stage_is_taught_a_bad_reply(planned):
    plan = planned(labelled(20), method="cascade", stages=[{"method": "sft"}, {"method": "kto"}])
    taught = [trained_on(item) for batch in batches.of_stage(plan, 0) for item in batch["items"]]
    assert sorted(taught) == sorted(reply for _, reply, good in judged(plan, 1) if good)
    assert [len(plan.rows(stage)) for stage in plan.stages] == [16, 32]


def test_the_rarer_kind_of_reply_is_weighed_up(planned):
    rows = labelled(20)
    plan = planned(rows[::2] + rows[1::8], {"eval": "test.jsonl"})
    given = Trl().translate(plan)[0]["arguments"]
    assert (given["desirable_weight"], given["undesirable_weight"]) == (1, 4)


def test_orpo_takes_pairs_and_is_judged_by_preference(planned):
    plan = planned(rows := pairs(20, PADDING), method="orpo")
    (stage,) = plan.stages
    assert (stage.learning_rate, stage.beta, plan.config.eval.scorer) == (2e-4, 0.1, "preference")
    sides = {tuple(map(trained_on, it.values())) for it in next(batches.of_stage(plan, 0))["items"]}
    assert sides <= {(f"{row['chosen']} <end>", f"{row['rejected']} <end>") for row in rows}


@pytest.mark.parametrize(
    ("method", "rows", "said"),
    [
        ("kto", labelled(20)[::2], "KTO needs bad replies"),
        ("kto", labelled(20)[1::2], "bad example"),
        ("orpo", labelled(20), "ORPO needs preference pairs"),
    ],
)
def test_rows_that_the_method_cannot_learn_from_are_refused(planned, method, rows, said):
    with pytest.raises(InputError, match=said):
        planned(rows, method=method)


def test_a_prompt_with_only_a_bad_reply_still_counts_as_trained_on(planned, monkeypatch):
    monkeypatch.setattr(Trl, "availability", lambda self: Availability(True, "installed"))
    rows = labelled(20)
    plan = planned(rows[:20:2] + rows[21::2])
    seen = seen_by([launch.create(plan, Context()).run], lambda: None)
    assert seen.keys >= {row.prompt_key for row in plan.sets["bad"].rows} != set()
