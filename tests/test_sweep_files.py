"""Making a sweep and its rows: isolation, the locks, and files that people edit."""

import json
import shutil

import pytest
import yaml

from carl_core.errors import Refused
from tests import tiny
from tests.sweeping import SHORT, Sweeping
from tests.sweeping import sweep as sweep


def test_a_new_sweep_has_its_files_and_locks_the_rows_that_train_would_test_on(
    carl, sweep, scratch
):
    made = sweep.ok("create", "--description", "Does rank matter?")
    definition = sweep.read("sweep.yaml")
    gate = carl("train", "--json").json["gate"]
    assert definition["locked_eval"]["test_set"] == gate["test_set"]
    assert definition["locked_eval"]["rows"] == gate["n"] == 40
    assert (definition["seeds"], made["primary_metric"]) == ([0, 1, 2], "accuracy")
    assert (
        definition["control_baseline"]["model"] == definition["anchor"]["config"]["model"]["base"]
    )
    index = yaml.safe_load((scratch / "research/index.yaml").read_text())
    assert index["sweeps"] == [{"sweep_id": "s", "status": "open", "parent": None}]
    assert "Does rank matter?" in (sweep.folder / "matrix.md").read_text()
    assert not any(str(scratch).encode() in each for each in sweep.files().values())
    assert sweep.refused("create")["code"] == "carl.sweep.exists"
    assert sweep.ok("next")["action"] == "add"


def test_every_command_needs_a_sweeps_id_and_a_bad_one_makes_nothing(carl, sweep, scratch):
    for verb in [
        "create",
        "add",
        "list",
        "next",
        "execute",
        "decide",
        "validate",
        "render",
        "promote",
        "audit",
    ]:
        done = carl("research", "sweep", verb, "--json")
        assert (done.code, "--sweep-id" in done.error["message"]) == (2, True)
    assert sweep.refused("list")["code"] == "carl.sweep.not_found"
    for name in ("../out", "last", "a b"):
        assert Sweeping(carl, name).refused("create")["code"] == "carl.usage.invalid"
    assert "no rows out" in sweep.refused("create", "--set", "eval.gate=none")["message"]
    assert "4 test rows" in sweep.refused("create", "--set", "data.eval_fraction=0.02")["message"]
    assert (
        "each name an anchor"
        in sweep.refused("create", "--config", "a", "--parent", "b")["message"]
    )
    assert [*scratch.glob("research/**/*")] == []


@pytest.mark.slow
def test_every_shipped_delta_makes_a_row_of_its_own_family(project, sweep, scratch):
    stages = [{"method": "sft", "epochs": 1}, {"method": "grpo", "steps": 2}]
    project(training={"stages": stages}, preprocessing={"system_prompt": "sort"})
    tiny.write_rows(scratch / "more.jsonl", tiny.sorting_rows(50, seed=9))
    sweep.ok("create")
    deltas = yaml.safe_load((scratch / "research/deltas.yaml").read_text())["deltas"]
    wanted = "rank targets learning_rate group_size coherence_reward system_prompt dedup data_mix"
    assert {*wanted.split()} <= deltas.keys()
    for name, delta in deltas.items():
        row = sweep.add(name, *filter(None, [delta.get("example")]))
        assert (row["family"], row["isolated"]) == (delta["family"], True)
        assert len(row["parameter_adequacy_plan"]) == len(delta["parameter_adequacy_plan"])
    rows = {row["delta_ref"]: row for row in sweep.read("queue.yaml")["rows"]}
    assert rows["rank"]["overrides"] == {"model.lora.rank": 32, "model.lora.alpha": 64}
    assert rows["length"]["overrides"] == {
        "training.stages.0.epochs": 2,
        "training.stages.1.steps": 4,
    }
    fields = """order delta_ref status description rationale hypothesis family overrides
        parameter_adequacy_plan execution_policy run_id followup_run_ids decision
        interpretation_status confounders next_action notes"""
    assert {*fields.split()} <= rows["rank"].keys()
    assert sweep.problems() == []


REFUSED = [
    ({"model.lora.rank": 4, "training.steps": 9}, "not_isolated", ["lora.rank", "training.steps"]),
    ({"data.train_fraction": 0.5, "preprocessing.dedup": "none"}, "not_isolated", ["dedup"]),
    ({"eval.scorer": "contains"}, "touches_eval", ["eval.scorer"]),
    ({"data.eval": "test.jsonl"}, "touches_eval", ["data.eval"]),
    ({"training.steps": 2}, "no_change", ["training.steps"]),
    ({"training.batch_size": 8}, "no_change", ["training.batch_size"]),
    ({"training.group_size": 4}, "no_change", ["training.group_size"]),
    ({"data.train": "copy.jsonl"}, "no_change", ["data.train"]),
    ({"training.seed": 7}, "sets_seed", ["training.seed"]),
]


def test_a_row_that_is_not_isolated_is_refused_when_added_and_when_edited(carl, sweep, scratch):
    shutil.copy(scratch / "train.jsonl", scratch / "copy.jsonl")
    sweep.ok("create")
    sweep.add("learning_rate")
    for overrides, code, keys in REFUSED:
        sets = [word for pair in overrides.items() for word in ("--set", "{}={}".format(*pair))]
        before = sweep.files()
        errors = [sweep.refused("add", "--delta", "mine", *sets)]
        assert sweep.files() == before
        sweep.edit_row(1, overrides=overrides, parameter_adequacy_plan=[], family=None)
        errors += [sweep.refused("execute"), *sweep("validate").json["problems"]]
        assert [each["code"] for each in errors] == [f"carl.sweep.{code}"] * 3
        assert all(key in each["message"] for key in keys for each in errors)
        assert "queue.yaml, line" in errors[1]["message"]
        sweep.edit_row(1, overrides={"training.steps": 5})
    assert carl("run", "list", "--json").json == []
    assert "mine" not in (scratch / "research/deltas.yaml").read_text()


def test_mistakes_in_a_new_row_name_their_fix(sweep, scratch):
    sweep.ok("create")
    sweep.add("rank")
    assert "rank" in sweep.refused("add", "--delta", "rnak")["hint"]
    assert "data.mix=" in sweep.refused("add", "--delta", "data_mix")["hint"]
    assert "learning_rate" in sweep.refused("add", "--delta", "a", "--set", "training.lr=1")["hint"]
    same = sweep.refused("add", "--delta", "a", "--set", "model.lora.rank=32")
    assert "same change as row 1" in same["message"]
    missing = sweep.refused("add", "--delta", "data_mix", "--set", "data.mix=no.jsonl")
    assert "no.jsonl" in missing["message"]
    plan = sweep.refused("add", "--delta", "length", "--adequacy", "eval.margin=1")
    assert plan["code"] == "carl.sweep.touches_eval"
    sweep.add("warm", "training.warmup=1", flags=["--rationale", "Gentler."])
    warm = yaml.safe_load((scratch / "research/deltas.yaml").read_text())["deltas"]["warm"]
    assert (warm["family"], warm["rationale"]) == ("training", "Gentler.")


def test_paths_are_from_where_the_command_is_typed(sweep, scratch, monkeypatch):
    (scratch / "more").mkdir()
    tiny.write_rows(scratch / "more/a.jsonl", tiny.sorting_rows(50, seed=9))
    sweep.ok("create")
    monkeypatch.chdir(scratch / "more")
    row = sweep.add("data_mix", "data.mix.share=0.2", "data.mix=a.jsonl")
    assert [each["to"] for each in row["changes"]] == ["./more/a.jsonl", 0.2]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.slow
def test_rewriting_keeps_comments_and_a_persons_own_words(sweep, scratch, ending):
    sweep.ok("create", "--seeds", "1")
    sweep.add("length", flags=["--hypothesis", "no: it # helps\n<b>*a lot*</b> | yes"])
    sweep.replace("queue.yaml", "status: ready", "status: ready  # ask Friday")
    sweep.replace("queue.yaml", "    run_id:", "    # above the id\n    run_id:")
    sweep.replace("queue.yaml", "confounders: []", "confounders:\n      - new labels  # since May")
    sweep.replace("queue.yaml", "next_action: ''", "next_action: Read the misses")
    sweep.replace("sweep.yaml", "  run_id: null", "  run_id: null  # the first one")
    for file in (sweep.folder / "queue.yaml", scratch / "research/deltas.yaml"):
        file.write_bytes((file.read_text() + "# at the end\n").replace("\n", ending).encode())
    sweep.add("mine", "model.lora.rank=4")
    sweep.ok("execute")
    sweep.ok("decide", "--finish")
    queue = (sweep.folder / "queue.yaml").read_bytes().decode()
    for comment in ("# ask Friday", "# above the id", "# since May", "# at the end"):
        assert queue.count(comment) == 1
    assert queue.count("\n") == queue.count(ending)
    assert "# the first one" in (sweep.folder / "sweep.yaml").read_text()
    assert "# at the end" in (scratch / "research/deltas.yaml").read_text()
    row = sweep.read("queue.yaml")["rows"][0]
    assert (row["status"], row["next_action"]) == ("completed", "Read the misses")
    assert row["hypothesis"] == "no: it # helps\n<b>*a lot*</b> | yes"
    assert row["confounders"][0]["message"] == "new labels"
    assert r"\<b\>\*a lot\*\</b\> \| yes" in (sweep.folder / "matrix.md").read_text()


def test_the_anchor_the_test_rows_and_the_scorer_are_locked(project, sweep, scratch):
    (scratch / "mine.py").write_text(
        "def score(completions, **_):\n    return [1] * len(completions)\n"
    )
    project(training=SHORT, eval={"scorer": "mine.py:score"})
    assert sweep.ok("create")["primary_metric"] == "score"
    sweep.add("rank")
    ids, rows = sweep.folder / "test_rows.txt", scratch / "train.jsonl"
    for file, change, code in (
        (
            sweep.folder / "sweep.yaml",
            lambda it: it.replace("steps: 2", "steps: 3"),
            "sweep.anchor_changed",
        ),
        (ids, lambda it: it[:-17], "sweep.eval_changed"),
        (scratch / "mine.py", lambda it: it.replace("[1]", "[0]"), "sweep.scorer_changed"),
        (rows, lambda it: it.replace("sort this", "sort"), "data.changed"),
    ):
        before = file.read_text()
        file.write_text(change(before))
        assert sweep.problems() == [sweep.refused("execute")["code"]] == [f"carl.{code}"]
        file.write_text(before)
    assert sweep.problems() == []


def test_a_damaged_or_newer_file_is_named_and_left_alone(sweep):
    sweep.ok("create")
    sweep.add("rank")
    queue = sweep.folder / "queue.yaml"
    whole = queue.read_text()
    for text, words in (
        (whole.replace("hypothesis:", "hypotesis:"), "hypothesis"),
        (whole + "  - [", "line"),
        (whole.replace("order: 1", "order: first"), "order"),
        (whole.replace("notes: ''", "accuracy: 0.9"), "accuracy"),
    ):
        queue.write_text(text)
        error = sweep.refused("add", "--delta", "length")
        assert "queue.yaml" in error["message"] and words in error["message"] + error["hint"]
        assert (sweep.problems(), queue.read_text()) == (["carl.config.invalid"], text)
    queue.write_text(whole.replace("format: 1", "format: 2"))
    assert sweep("list").error["code"] == "carl.format.too_new"
    queue.write_text(whole)
    (sweep.folder / "registry.jsonl").write_text(json.dumps({"format": 1}) + "\n")
    assert "registry.jsonl, line 1" in sweep.refused("render")["message"]


def test_an_agent_needs_approval_to_train_and_can_not_overrule(sweep, agent, scratch):
    bot = agent()
    sweep.ok("create", "--seeds", "1")
    bot.call("research.sweep.add", sweep_id="s", delta="rank")
    with pytest.raises(Refused, match="approval"):
        bot.call("research.sweep.execute", sweep_id="s")
    request = json.dumps(sweep.carl("approval", "list", "--json").json)
    assert "Row 1 rank: 1 run" in request and "model.lora.rank: 16 -> 32" in request
    done = agent("other", approve=True).call("research.sweep.execute", sweep_id="s")
    assert done["rows"][0]["status"] == "completed"
    with pytest.raises(Refused):
        bot.call(
            "research.sweep.decide", sweep_id="s", row="1", decision="keep", reason="I like it"
        )
    assert bot.call("research.sweep.decide", sweep_id="s")["rows"][0]["decision"] == "defer"


def test_in_a_cascade_a_stages_data_is_data_and_a_dropped_stage_shows_what_follows(
    project, sweep, scratch
):
    project(training={"stages": [{"method": "sft", "steps": 4}, {"method": "grpo", "steps": 2}]})
    shutil.copy(scratch / "train.jsonl", scratch / "copy.jsonl")
    sweep.ok("create")
    assert sweep.add("own", "training.stages.0.data=test.jsonl")["family"] == "data"
    for code, *settings in (
        ("not_isolated", "training.stages.0.data=test.jsonl", "training.learning_rate=0.003"),
        ("no_change", "training.stages.0.data=copy.jsonl"),
        ("sets_seed", "training.stages=[{method: sft, seed: 5}]"),
    ):
        sets = [word for each in settings for word in ("--set", each)]
        assert sweep.refused("add", "--delta", "a", *sets)["code"] == f"carl.sweep.{code}"
    summary = sweep.add("plain", "training.method=sft")["summary"]
    assert "stages.0.steps: 4 -> none" in summary and "training.learning_rate: none ->" in summary


@pytest.mark.slow
def test_rows_that_are_copied_or_merged_by_hand_get_their_own_runs_and_cards(sweep):
    sweep.ok("create", "--seeds", "1")
    (sweep.folder / "queue.yaml").write_text(
        "rows:\n"
        "- &base {order: 1, delta_ref: rank, overrides: {model.lora.rank: 2}}\n"
        "- {<<: *base, order: 2, overrides: {model.lora.rank: 4}}\n"
    )
    sweep.ok("execute", "--row", "1")
    assert [row["status"] for row in sweep.ok("list")] == ["completed", "ready"]
    sweep.edit_row(2, folder="rows/01-rank")
    rows = sweep.ok("execute")["rows"]
    assert [row["folder"] for row in rows] == ["rows/01-rank", "rows/02-rank"]
    assert "16 -> 2" in (sweep.folder / "rows/01-rank/result_card.md").read_text()
