"""Executing a sweep, with real runs of a tiny model."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import Interrupted
from tests import tiny
from tests.conftest import COMMAND
from tests.sweeping import SHORT, Sweeping
from tests.sweeping import sweep as sweep


def runs(carl):
    return {run["run_id"]: run for run in carl("run", "list", "--json").json}


def ids(row):
    return [row["run_id"], *row["other_seed_run_ids"]]


@pytest.mark.slow
def test_a_sweep_from_start_to_finish_and_then_in_a_fresh_clone(
    carl, project, sweep, scratch, monkeypatch
):
    project(training={"steps": 60, "learning_rate": 1e-2})
    sweep.ok("create")
    flags = ["--hypothesis", "It won't learn.", "--adequacy", "training.steps=3"]
    sweep.add("learning_rate", "training.learning_rate=0", flags=flags)
    sweep.add("targets", flags=["--execution-policy", "screen_only"])
    found = sweep.ok("execute")
    frozen, screen = found["rows"]
    assert runs(carl).keys() == {*ids(found["anchor"]), *ids(frozen)} and len(runs(carl)) == 6
    scores = [runs(carl)[each]["gate"]["candidate"] for each in ids(found["anchor"])]
    assert found["anchor"]["result"]["seed_scores"] == pytest.approx(scores)
    assert frozen["result"]["score"] == pytest.approx(found["control_baseline"]["score"])
    assert frozen["comparison"]["gain"] == pytest.approx(
        frozen["result"]["score"] - sum(scores) / 3
    )
    assert (frozen["comparison"]["verdict"], frozen["isolated"]) == ("worse", True)

    before = {"research_card.md", "campaign.yaml"}
    full, short = (sweep.folder / row["folder"] for row in (frozen, screen))
    assert {each.name for each in full.iterdir()} == before | {"result_card.md"}
    assert {each.name for each in short.iterdir()} == before | {"screen.md"}
    assert sweep.read(f"{frozen['folder']}/campaign.yaml")["written_at"] < min(
        runs(carl)[each]["created_at"] for each in ids(frozen)
    )
    card = (full / "result_card.md").read_text()
    assert "training.learning_rate: 0.01 -> 0" in card and f"{scores[0]:.1%}" in card
    assert "Training time" in card and "It won't learn." in card
    assert "| Steps | 15 | 15 |" in (short / "screen.md").read_text()
    assert (screen["status"], screen["run_id"]) == ("screened", None)
    assert sweep.refused("promote", "--row", "2")["code"] == "carl.sweep.screen_only"

    assert sweep.ok("execute")["executed"] == [] and len(runs(carl)) == 6
    sweep.ok("execute", "--followup")
    rows = sweep.ok("decide")["rows"]
    assert (rows[0]["decision"], len(rows[0]["followup_run_ids"])) == ("reject", 3)
    assert len(sweep.ok("audit")) == 9

    original = {file.name: content for file, content in sweep.files().items()}
    shutil.copytree(scratch / "research", scratch.parent / "clone/research")
    monkeypatch.chdir(scratch.parent / "clone")
    monkeypatch.setenv("CARL_HOME", str(scratch.parent / "other state"))
    (sweep.folder / "matrix.md").unlink()
    assert sweep.ok("render")["rows"][0]["comparison"] == rows[0]["comparison"]
    assert {file.name: content for file, content in sweep.files().items()} == original
    assert sweep.problems() == [] and runs(carl) == {}
    (sweep.folder / "registry.jsonl").unlink()
    assert "carl.sweep.missing_run" in sweep.problems()


@pytest.mark.slow
def test_a_failed_row_stays_and_a_rerun_gets_new_folders(carl, sweep):
    sweep.ok("create", "--seeds", "2")
    sweep.add("huge", "training.learning_rate=1e30", "training.steps=9")
    sweep.add("other", "model.base=./nowhere")
    sweep.add("rank")
    assert sweep.refused("execute", "--device", "cuda:9")["code"] == "carl.device.unavailable"
    done = sweep("execute")
    assert done.code == 1
    assert [row["status"] for row in done.json["rows"]] == ["failed", "failed", "completed"]
    matrix = (sweep.folder / "matrix.md").read_text()
    assert "| 1 huge |" in matrix and "NaN" in matrix and "There is no folder nowhere" in matrix
    assert sweep.ok("execute")["executed"] == []
    for audit in (sweep.ok("audit"), carl("research", "audit", "--json").json):
        assert (audit[0]["run_id"], audit[0]["level"]) == (
            done.json["rows"][0]["run_id"],
            "diverged",
        )

    old = done.json["rows"][2]
    card = (sweep.folder / old["folder"] / "result_card.md").read_text()
    sweep.edit_row(3, overrides={"model.lora.rank": 4})
    assert sweep.refused("execute")["code"] == "carl.sweep.stale"
    again = sweep.ok("execute", "--row", "3", "--rerun")
    new = again["rows"][2]
    assert (new["folder"], new["status"], again["tried"]) == ("rows/03-rank.2", "completed", 4)
    assert len({*ids(old), *ids(new)}) == 4 and {*ids(old)} <= runs(carl).keys()
    assert (sweep.folder / old["folder"] / "result_card.md").read_text() == card


@pytest.mark.slow
def test_executing_again_resumes_the_very_run_and_keeps_edits_made_meanwhile(carl, sweep):
    sweep.ok("create", "--seeds", "2")
    sweep.add("length", "training.steps=6")

    def stop(event):
        if event.kind == "step" and event.data["step"] == 4:
            assert sweep.ok("list")[0]["status"] == "running"
            assert sweep("execute").error["code"] == "carl.research.busy"
            sweep.add("rank")
            sweep.replace("queue.yaml", "order: 2", "order: 9")
            sweep.replace("queue.yaml", "order: 1", "order: 2")
            context.stop_requested = True

    context = Context(emit=stop)
    with pytest.raises(Interrupted) as stopped:
        gate.run("research.sweep.execute", {"sweep_id": "s"}, context)
    assert "sweep execute --sweep-id s" in stopped.value.hint
    begun, added = sweep.read("queue.yaml")["rows"]
    assert (begun["status"], added["status"], len(runs(carl))) == ("interrupted", "ready", 3)
    rows = sweep.ok("execute")["rows"]
    assert (rows[0]["run_id"], len(runs(carl))) == (begun["run_id"], 6)
    sweep.replace("sweep.yaml", "[0, 1]", "[0, 1, 2]")
    assert [len(ids(row)) for row in sweep.ok("execute")["rows"]] == [3, 3]
    assert len(runs(carl)) == 9


@pytest.mark.slow
def test_a_killed_sweep_goes_on(carl, sweep):
    sweep.ok("create", "--seeds", "2")
    sweep.add("length", "training.steps=200")
    command = [COMMAND, "research", "sweep", "execute", "--sweep-id", "s"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "/200" in line)
        process.send_signal(signal.SIGKILL)
    (row,) = sweep.ok("list")
    assert row["status"] == "interrupted"
    (done,) = sweep.ok("execute")["rows"]
    assert (done["status"], done["run_id"], len(runs(carl))) == ("completed", row["run_id"], 4)


@pytest.mark.slow
def test_a_run_becomes_the_first_seed_and_drift_since_then_is_a_confounder(carl, sweep, scratch):
    run = carl("train", "--json").json
    made = sweep.ok("create", "--anchor", run["run_id"][:6], "--seeds", "2")
    assert made["anchor"]["run_id"] == run["run_id"]
    sweep.add("rank")
    (row,) = sweep.ok("execute")["rows"]
    assert len(runs(carl)) == 4 and row["isolated"]
    assert not [each for each in row["confounders"] if "drift" in each["code"]]

    with (scratch / "train.jsonl").open("a") as file:
        print(json.dumps({"prompt": "sort this plum", "answer": "fruit"}), file=file)
    assert [each["code"] for each in sweep.ok("validate")["warnings"]] == ["carl.sweep.data_drift"]
    sweep.add("length")
    sweep.ok("execute")

    def drifted():
        rows = sweep.read("queue.yaml")["rows"]
        return ["data_drift" in [each["code"] for each in row["confounders"]] for row in rows]

    assert drifted() == [False, True]
    sweep.ok("execute", "--row", "anchor", "--rerun")
    assert drifted() == [True, False]
    sweep.replace("sweep.yaml", sweep.read("sweep.yaml")["anchor"]["run_id"], row["run_id"])
    assert "carl.sweep.anchor_changed" in sweep.problems()


@pytest.mark.slow
def test_a_row_that_trains_on_the_test_rows_or_reads_other_columns_has_the_same_exam(
    carl, sweep, scratch
):
    rows = [row | {"system": "sort"} for row in tiny.sorting_rows(260)]
    tiny.write_rows(scratch / "train.jsonl", rows[:200])
    tiny.write_rows(scratch / "more.jsonl", rows)
    lock = sweep.ok("create", "--seeds", "1")["locked_eval"]
    sweep.add("more", "data.train=more.jsonl")
    sweep.add("system_prompt", "preprocessing.system_prompt=sort this")
    more, prompted = sweep.ok("execute")["rows"]
    assert {run["gate"]["test_set"] for run in runs(carl).values()} == {lock["test_set"]}
    assert more["result"]["train_rows"] == 260 - lock["rows"]
    assert more["isolated"] and prompted["isolated"]
    assert "one seed" in more["proposal"]["reason"]


@pytest.mark.slow
def test_each_task_has_its_own_final_metric(carl, project, scratch):
    project(training=SHORT)
    labels = Sweeping(carl, "labels")
    labels.ok("create", "--metric", "log_loss", "--seeds", "1")
    labels.add("length", "training.steps=30")
    found = labels.ok("execute")
    (row,), anchor = found["rows"], found["anchor"]["result"]
    assert row["comparison"]["gain"] == pytest.approx(anchor["score"] - row["result"]["score"])
    assert row["comparison"]["gain"] > 0 and row["result"]["brier"] < anchor["brier"]
    for page in ("matrix.md", f"{row['folder']}/result_card.md"):
        assert f"{row['result']['roc_auc']:.3f}" in (labels.folder / page).read_text()

    tiny.write_rows(
        scratch / "train.jsonl", [{"text": it["prompt"]} for it in tiny.sorting_rows(99)]
    )
    run = carl("train", "--json").json
    assert run["gate"]["scorer"] == "loss"
    made = Sweeping(carl, "text").ok("create", "--anchor", run["run_id"])
    assert (made["primary_metric"], made["anchor"]["run_id"]) == ("bits_per_character", None)
    learnt = carl("train", "--set", "training.steps=40", "--json").json["gate"]
    assert (learnt["verdict"], learnt["after"]["collapsed"]) == ("better", False)


def test_audit_ranks_a_spike_and_a_relapse_above_a_steady_fall(carl, sweep):
    steady = [(4 * 0.8**at, 1.0) for at in range(12)]
    shapes = {
        "steady": steady,
        "spike": [*steady[:8], (steady[8][0], 5.0), *steady[9:]],
        "relapse": [*steady[:6], *[(9.0, 30.0)] * 6],
    }
    for name, shape in shapes.items():
        run = carl("train", "--set", f"name={name}", "--json")
        lines = [
            run.history[0] | {"step": step, "loss": loss, "grad_norm": norm}
            for step, (loss, norm) in enumerate(shape, 1)
        ]
        tiny.write_rows(Path(run.json["run_dir"], "train_history.jsonl"), lines)
    found = carl("research", "audit", "--json").json
    assert [(each["name"], each["level"]) for each in found] == [
        ("relapse", "unstable"),
        ("spike", "uneven"),
        ("steady", "steady"),
    ]
    assert "5.0-fold at step 9" in carl("research", "audit").out


@pytest.mark.slow
def test_what_a_rows_id_leaves_out_is_watched_too(project, sweep, scratch, tiny_model):
    def codes(row):
        return {each["code"] for each in row["confounders"]} - {"one_seed", "no_lift", "collapsed"}

    shutil.copytree(tiny_model(), scratch / "m")
    (scratch / "mine.py").write_text("def f(completion, accept, **_):\n    return len(accept)\n")
    rows = [row | {"accept": "a", "system": "sort"} for row in tiny.sorting_rows(100)]
    file = tiny.write_rows(scratch / "train.jsonl", rows)
    project(model={"base": "./m"}, training=SHORT, eval={"scorer": "mine.py:f"})
    sweep.ok("create", "--seeds", "1")
    sweep.ok("execute")
    sweep.add("data_fraction")
    sweep.add("idle", "training.warmup=1")

    tiny.write_rows(file, [row | {"accept": "ab"} for row in rows])
    assert sweep.problems() == [sweep.refused("execute")["code"]] == ["carl.sweep.eval_changed"]
    file.write_bytes(tiny.write_rows(file, rows).read_bytes().replace(b"\n", b"\r\n"))
    sweep.edit_row(2, overrides={"preprocessing.chat_template": "model"})
    assert [*map(codes, sweep.ok("execute")["rows"])] == [set(), {"no_effect"}]

    with (scratch / "m/chat_template.jinja").open("a") as template:
        template.write("{# mended #}")
    sweep.add("rank")
    assert [each["code"] for each in sweep.ok("validate")["warnings"]] == ["carl.sweep.file_drift"]
    assert codes(sweep.ok("execute")["rows"][2]) == {"file_drift"}
