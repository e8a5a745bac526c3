"""Keep, reject and defer, on exported runs whose scores the test chooses."""

import pytest

from tests import tiny
from tests.sweeping import Sweeping
from tests.sweeping import judged as judged

RATES = [{"training.learning_rate": factor} for factor in ("x0.3", "x3")]


def decided(sweep):
    rows = sweep.ok("decide")["rows"]
    assert [row["decision"] for row in sweep.read("queue.yaml")["rows"]] == [
        row["decision"] for row in rows
    ]
    return [(row["decision"], " ".join(row["proposal"].values())) for row in rows]


def test_better_and_no_worse_are_kept_and_the_unclear_says_what_would_settle_it(judged):
    for order, accuracy in enumerate((0.75, 0.602, 0.59), 1):
        judged.add("rank", f"model.lora.rank={order}")
        judged.pretend(order, accuracy)
    better, level, unclear = decided(judged)
    assert (better[0], level[0], unclear[0]) == ("keep", "keep", "defer")
    assert "better than the anchor" in better[1] and "no worse" in level[1]
    assert "test rows" in unclear[1]
    assert judged.ok("next")["command"].endswith("promote --sweep-id s --row 1")
    assert "1 rank, 2 rank" in judged.refused("promote")["message"]
    assert judged.refused("promote", "--row", "3")["code"] == "carl.sweep.not_kept"
    queue = (judged.folder / "queue.yaml").read_text()
    assert "0.75" not in queue and "%" not in queue


def test_doing_worse_once_is_not_enough(judged):
    judged.add("rank")
    judged.pretend(1, 0.4)
    ((decision, why),) = decided(judged)
    assert (decision, "x0.3" in why, "--followup" in why) == ("defer", True, True)
    assert judged.ok("next")["action"] == "followup"
    assert "at most 6 more runs" in (judged.folder / "rows/01/result_card.md").read_text()
    judged.pretend(1, 0.4, RATES[0])
    assert decided(judged)[0][0] == "defer"
    judged.pretend(1, 0.45, RATES[1])
    assert decided(judged)[0][0] == "reject"
    assert "With training.learning_rate=x3: 4" in judged.shown("render")
    assert judged.read("queue.yaml")["rows"][0]["interpretation_status"] == "settled"
    for plan, decision in (([], "defer"), (["Read it"], "defer"), (["[x] Read it"], "reject")):
        judged.edit_row(1, parameter_adequacy_plan=plan, followup_run_ids=[])
        assert decided(judged)[0][0] == decision


@pytest.mark.parametrize(
    ("facts", "last", "words"),
    [
        ({}, 0.6, "not clearly so with training.learning_rate=x3"),
        ({"train_seconds": 50}, 0.4, "trains faster"),
        ({"environment": {"torch": "3"}}, 0.4, "torch was 2"),
    ],
)
def test_a_worse_row_is_not_rejected_if_something_speaks_for_it(judged, facts, last, words):
    judged.add("rank")
    judged.pretend(1, 0.4, **facts)
    judged.pretend(1, 0.4, RATES[0])
    judged.pretend(1, last, RATES[1])
    ((decision, why),) = decided(judged)
    assert (decision, words in why) == ("defer", True)


@pytest.mark.slow
def test_a_blocking_confounder_stops_a_better_row_from_being_kept(judged):
    cases = [
        ({"environment": {"torch": "3"}}, "package_drift"),
        ({"collapsed": True}, "collapsed"),
        ({"keys": {"training.steps": 99}}, "not_isolated"),
        ({"scores": [None] + [1] * 499}, "unscored_rows"),
        ({}, "noted"),
    ]
    for order, (facts, _) in enumerate(cases, 1):
        judged.add("rank", f"model.lora.rank={order}")
        judged.pretend(order, 0.9, **facts)
    judged.edit_row(5, confounders=["The labels were redone."])
    assert {decision for decision, _ in decided(judged)} == {"defer"}
    rows = judged.read("queue.yaml")["rows"]
    assert [row["confounders"][0]["code"] for row in rows] == [code for _, code in cases]
    judged.edit_row(5, confounders=[{"message": "Minor.", "blocking": False}])
    assert judged.problems() == ["carl.sweep.stale_decision"]
    assert decided(judged)[4][0] == "keep"
    judged.replace("sweep.yaml", "- 2\n", "")
    assert "taken out" in decided(judged)[4][1]


@pytest.mark.slow
def test_more_rows_widen_the_interval_and_deleting_one_that_ran_does_not_undo_that(judged):
    def first():
        return judged.ok("render")["rows"][0]["comparison"]

    judged.add("rank")
    judged.pretend(1, 0.616)
    alone = first()
    for order in range(2, 11):
        judged.add("rank", f"model.lora.rank={order}")
        judged.pretend(order, 0.6)
    among = first()
    assert (alone["verdict"], among["verdict"]) == ("better", "inconclusive")
    assert (alone["confidence"], among["confidence"]) == pytest.approx((0.95, 0.995))
    queue = judged.folder / "queue.yaml"
    queue.write_text(queue.read_text().partition("  - order: 2")[0])
    assert first()["confidence"] == pytest.approx(0.995)
    assert judged.add("length")["order"] == 11


def test_a_person_overrules_with_a_reason_that_is_kept(judged):
    judged.add("rank")
    judged.pretend(1, 0.4)
    overrule = ("--row", "rank", "--decision", "keep")
    assert judged.refused("decide", *overrule)["code"] == "carl.sweep.no_reason"
    judged.edit_row(1, decision="keep")
    assert judged.problems() == [judged.refused("decide")["code"]] == ["carl.sweep.no_reason"]
    assert judged.refused("promote", "--row", "1")["code"] == "carl.sweep.not_kept"
    judged.ok("decide", *overrule, "--reason", "We must ship it.")
    (row,) = judged.ok("decide")["rows"]
    assert (row["decision"], row["interpretation_status"]) == ("keep", "overruled")
    assert (row["overrule"]["proposed"], row["overrule"]["reason"]) == ("defer", "We must ship it.")
    for page in ("matrix.md", "rows/01/result_card.md"):
        assert "We must ship it." in (judged.folder / page).read_text()
    (row,) = judged.ok("decide", "--row", "1", "--decision", "defer")["rows"]
    assert (row["overrule"], row["notes"]) == (
        None,
        ["Earlier overruled to keep: We must ship it."],
    )


@pytest.mark.slow
def test_promotion_ends_the_sweep_and_only_a_new_one_has_the_row_as_its_anchor(carl, judged):
    judged.add("rank")
    judged.pretend(1, 0.8)
    held = judged.read("sweep.yaml")["anchor"]
    promoted = judged.ok("promote", "--into", "t")
    assert (judged.read("sweep.yaml")["anchor"], promoted["status"]) == (held, "finished")
    child = Sweeping(carl, "t").read("sweep.yaml")
    assert child["anchor"]["config"]["model"]["lora"]["rank"] == 32
    assert (child["parent"], child["seeds"]) == ("s", [3, 4, 5])
    assert child["locked_eval"] == judged.read("sweep.yaml")["locked_eval"]
    plan = carl(
        "train", "--config", promoted["config"], "--dry-run", "--no-estimate", "--json"
    ).json
    assert plan["data"]["test"]["rows_hash"] == child["locked_eval"]["test_set"]
    assert plan["config"]["model"]["lora"]["rank"] == 32

    before = judged.files()
    for verb in (["add", "--delta", "length"], ["execute"], ["decide"], ["promote"]):
        assert judged.refused(*verb)["code"] == "carl.sweep.finished"
    judged.ok("render")
    assert (judged.files(), judged.problems()) == (before, [])
    judged.edit_row(1, hypothesis="I knew it.")
    assert judged.problems() == ["carl.sweep.finished"]
    judged.replace("sweep.yaml", "status: finished", "status: open")
    assert judged.refused("execute")["code"] == "carl.sweep.finished"


@pytest.mark.slow
def test_the_forest_plot_puts_each_row_on_its_side_of_zero(judged):
    for order, accuracy in enumerate((0.8, 0.4), 1):
        judged.add("rank", f"model.lora.rank={order}")
        judged.pretend(order, accuracy)
    found = judged.ok("render")
    better, worse, axis = found["plot"]
    assert worse.index("┤") < axis.index(" 0 ") + 1 == better.index("│") < better.index("├")
    assert better in judged.shown("render") and better in (judged.folder / "matrix.md").read_text()
    image = (judged.folder / "forest.png").read_bytes()
    assert image.startswith(b"\x89PNG")
    judged.add("length")
    assert (judged.folder / "forest.png").read_bytes() != image


def test_deleting_a_step_that_spoke_for_a_row_does_not_get_it_rejected(judged):
    judged.add("rank")
    judged.pretend(1, 0.4)
    judged.pretend(1, 0.4, RATES[0])
    judged.pretend(1, 0.6, RATES[1])
    judged.edit_row(1, parameter_adequacy_plan=RATES[:1])
    judged.edit_row(1, overrides={"model": {"lora": {"rank": "x2"}}})
    ((decision, why),) = decided(judged)
    assert (decision, "not clearly so" in why) == ("defer", True)


def test_a_persons_confounder_stays_whatever_its_code_and_no_result_can_not_be_kept(judged):
    judged.add("rank")
    judged.add("length")
    judged.pretend(1, 0.9)
    judged.edit_row(1, confounders=[{"code": "leakage", "message": "Seen before."}])
    assert judged.ok("decide")["rows"][0]["decision"] == "defer"
    assert judged.read("queue.yaml")["rows"][0]["confounders"][0]["code"] == "leakage"
    error = judged.refused("decide", "--row", "2", "--decision", "keep", "--reason", "A hunch.")
    assert error["code"] == "carl.sweep.not_kept"
    before = (judged.folder / "queue.yaml").read_text()
    (judged.folder / "registry.jsonl").unlink()
    assert judged.refused("render")["code"] == "carl.sweep.missing_run"
    assert (judged.folder / "queue.yaml").read_text() == before


def test_promotion_says_if_the_rows_own_data_has_changed_since(judged, scratch):
    tiny.write_rows(scratch / "clean.jsonl", tiny.sorting_rows(900))
    judged.add("clean", "data.train=clean.jsonl")
    data = judged.read("sweep.yaml")["anchor"]["data"]
    judged.pretend(1, 0.9, data=data | {"train": data["train"] | {"rows_hash": "b", "sha256": "b"}})
    assert "clean.jsonl changed" in judged.shown("validate")
    assert "clean.jsonl changed" in judged("promote").err
