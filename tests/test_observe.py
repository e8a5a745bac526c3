"""`carl observe`."""

import json
import math
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from carl.evals.observing.findings import findings
from carl.evals.observing.history import History
from carl.evals.observing.table import Table
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests import logged, stored_runs
from tests.provider_server import fail, say


def kinds(found, *levels):
    wanted = (each for each in found if not levels or each["level"] in levels)
    return [each["code"].removeprefix("carl.observe.") for each in wanted]


def judged(lines):
    table = Table("log")
    for line in lines:
        table.add(line)
    return findings(History("jsonl", "log", table.stages()))


def falling(count=20, key="loss"):
    return [{"step": step, key: 2 / step} for step in range(1, count + 1)]


@pytest.fixture
def observe(carl, scratch):
    def run(lines, *words):
        return carl("observe", logged.write(scratch / "log.jsonl", lines), *words, "--json").json

    return run


@pytest.mark.parametrize(("make", "fault"), logged.CASES)
def test_each_fault_is_named_and_no_other(make, fault):
    found = judged(make(1, fault, steps=60))
    wanted = [fault] if fault in logged.FAULTS else []
    assert kinds(found, "problem")[:1] == wanted
    assert ("healthy" in kinds(found)) == (not wanted)
    assert ("grpo_loss_near_zero" in kinds(found)) == (make is logged.grpo)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "fault"), logged.CASES)
def test_rates_of_false_alarms_and_misses(make, fault):
    """The rules were set on seeds below 1000. With -s, this prints the table in the docs."""
    found = [kinds(judged(make(seed, fault)), "problem") for seed in range(1000, 1200)]
    wrong = sum(fault not in each if fault in logged.FAULTS else bool(each) for each in found)
    print(f"\n{make.__name__} {fault}: {wrong} wrong of {len(found)}")
    assert wrong <= (10 if fault in logged.FAULTS else 2)


def test_the_best_reward_tells_solved_from_stuck(observe):
    lines = [
        {
            "step": at,
            "reward": min(2, at / 5),
            "reward_std": (at < 9 and 0.5) or 0,
            "entropy": 0.8**at,
        }
        for at in range(1, 31)
    ]
    assert kinds(observe(lines)["findings"]) == ["tied_groups"]
    assert kinds(observe(lines, "--best-reward", 5)["findings"]) == ["collapse"]
    solved = observe(lines, "--best-reward", 2)["findings"]
    assert kinds(solved) == ["healthy", "tied_groups"] and "solved" in solved[1]["message"]


def test_neither_a_few_steps_nor_a_flat_loss_is_healthy():
    assert kinds(judged([])) == kinds(judged(falling(4))) == ["too_little_data"]
    flat = [{"step": at, "loss": 2 + 0.01 * math.sin(at * at)} for at in range(60)]
    assert kinds(judged(flat)) == ["no_progress"]


def by_hand(count, **curves):
    """Each curve is a number, or a function of how far along the run is."""
    return [
        {"step": at + 1}
        | {key: it(at / (count - 1)) if callable(it) else it for key, it in curves.items()}
        for at in range(count)
    ]


def to_zero(along):
    return max(0.01, 2 - 2 * along)


SHORT_LOGS = [
    ("collapse", {"reward": 0.25, "entropy": to_zero}),
    ("collapse", {"reward": lambda at: 0.6 - 0.4 * at, "entropy": to_zero}),
    ("collapse", {"reward": 0.25, "phi": lambda at: min(0.99, 0.6 + 0.6 * at)}),
    ("collapse", {"reward": 2.5, "entropy": to_zero}),
    ("tied_groups", {"reward": 0, "entropy": 1.2}),
    ("truncation", {"reward": 0.2, "clipped_ratio": 0.8}),
    ("divergence", {"loss": lambda at: 2 - at if at < 1 else 400}),
    ("healthy", {"reward": lambda at: 0.2 + 0.75 * at, "entropy": to_zero}),
    ("healthy", {"reward": lambda at: min(0.6, 0.2 + at), "entropy": lambda at: 2 - 1.8 * at}),
    ("healthy", {"reward": lambda at: 0.2 + 0.5 * at, "truncated": 7}),
    ("too_little_data", {"loss": 2.0}),
    ("too_little_data", {"loss": 0.0, "entropy": to_zero}),
    ("too_little_data", {"reward": 0.3, "frac_reward_zero_std": 0.85}),
    ("too_little_data", {"reward": 0.3, "entropy": lambda at: 2 - 1.6 * at}),
]


@pytest.mark.parametrize("count", [10, 25])
def test_short_logs_with_few_keys(count):
    found = [kinds(judged(by_hand(count, **curves)))[0] for _, curves in SHORT_LOGS]
    assert found == [wanted for wanted, _ in SHORT_LOGS]


def test_what_a_flat_or_a_rising_loss_is_called():
    assert "grpo_loss_near_zero" in kinds(judged(by_hand(12, loss=lambda at: 0.01 * at - 0.005)))
    assert kinds(judged([{"step": 10 * at, "loss": 2} for at in range(12)])) == ["no_progress"]
    [rising] = judged(by_hand(12, loss=lambda at: 2 + 0.4 * at * (at > 0.8)))
    assert rising["code"].endswith("no_progress") and "lower learning rate" in rising["message"]


@pytest.mark.slow
def test_a_run_that_died_is_not_healthy(carl):
    losses = stored_runs.sft(*(each["loss"] for each in falling()))
    for status, wanted in (
        ("failed", "unfinished"),
        ("killed", "unfinished"),
        ("stopped", "healthy"),
    ):
        run = stored_runs.store(history=losses, status=status)
        assert kinds(carl("observe", run.id, "--json").json["findings"]) == [wanted]
    (run.path / "config.yaml").write_text("")
    assert carl("observe", run.path, "--json").error["code"] == "carl.run.unreadable"
    (run.path / "config.yaml").unlink()
    assert carl("observe", run.path, "--json").error["code"] == "carl.run.unreadable"


def test_nan_is_divergence_unless_it_is_a_skipped_step_or_an_empty_cell():
    for word in (math.nan, math.inf, "NaN", 10**400):
        [found] = judged([*falling(), {"step": 21, "loss": word}])
        assert found["code"] == "carl.observe.divergence" and "since step 21" in found["message"]
    skipped = [it | {"grad_norm": math.inf if it["step"] in (1, 20) else 1} for it in falling()]
    cells = [it | {"eval_loss": math.nan} for it in falling()]
    cells.append({"step": 20, "loss": math.nan, "eval_loss": 0.2})
    assert kinds(judged(skipped)) == kinds(judged(cells)) == ["healthy"]
    # This is how transformers logs a NaN loss.
    hidden = [{"step": step, "loss": 0.0, "grad_norm": math.nan} for step in (21, 22, 23)]
    nulls = [{"step": step, "loss": None} for step in (21, 22)]
    assert kinds(judged(falling() + hidden)) == kinds(judged(falling() + nulls)) == ["divergence"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda at, it: {"_step": at, "train/loss": it, "train/global_step": at},
        lambda at, it: {"iteration": str(at), "train_loss": str(it)},
        lambda at, it: {"step": at, "data": {"train": {"Loss": it}}},
        lambda at, it: {"current_steps": at, "loss": it, "policy_loss": 9, "split": "train"},
        lambda at, it: {"epoch": (at - 1) // 5, "step": (at - 1) % 5 + 1, "loss": it},
        lambda at, it: {"loss": it},
    ],
)
def test_spellings(observe, spell):
    lines = [spell(it["step"], it["loss"]) for it in falling()]
    assert observe(lines)["stages"] == observe(falling())["stages"]


def test_stages_are_judged_apart_and_a_resume_replaces_steps(observe):
    sft, grpo = logged.sft(1, steps=40), logged.grpo(1, "collapse", steps=40)
    later = [line | {"step": line["step"] + 40} for line in grpo]
    for lines in (sft + grpo, sft + later):
        seen = observe(lines)
        assert kinds(seen["findings"], "problem", "ok") == ["collapse"]
        assert (len(seen["stages"]), seen["findings"][0]["stage_index"]) == (2, 1)
    whole = observe(falling())["stages"]
    lost = [{"step": 13, "loss": math.nan}]
    assert observe(falling(12) + lost + falling()[9:])["stages"] == whole
    assert observe(falling()[::-1])["stages"] == whole


def test_a_trainers_folder_gives_its_latest_state_without_the_summary(carl, scratch):
    logged.state(scratch / "out/checkpoint-9/trainer_state.json", falling(9), 20)
    summary = {"step": 20, "train_loss": 9.0, "train_runtime": 1.0}
    logged.state(scratch / "out/checkpoint-20/trainer_state.json", [*falling(), summary])
    seen = carl("observe", "out", "--json").json
    assert (seen["status"], seen["stages"][0]["curves"]["loss"]["last"]) == ("completed", 0.1)
    assert carl("observe", "out/checkpoint-9", "--json").json["status"] is None


def test_what_is_passed_over_is_said_and_bad_input_names_its_cause(carl, scratch):
    log = logged.write(scratch / "log.jsonl", falling())
    log.write_text(f'Starting\n{log.read_text()}{{"step": 21, "lo')
    seen = carl("observe", log, "--json").json
    assert seen["step"] == 20 and "line 1" in seen["notes"][0] and "unfinished" in seen["notes"][1]
    for text, code in (
        ("step,loss\n1,2\n", "unreadable"),
        ('{"prompt": "a"}\n', "no_metrics"),
        ('{\n"log_history": [{"loss": 1}, {"lo', "unreadable"),
        ("SQLite format 3\0" + "x" * 200, "unreadable"),
    ):
        log.write_text(text)
        ended = carl("observe", log, "--json")
        assert (ended.code, ended.error["code"]) == (2, f"carl.observe.{code}")
    assert carl("observe", "absent", "--json").error["code"] == "carl.observe.not_found"
    assert carl("observe", "--json").error["code"] == "carl.run.not_found"


def test_plots_fit_80_columns_and_show_the_shape(carl, scratch):
    lines = [it | {"phi": 0.5, "stage": "\x1b[31m[red]"} for it in logged.grpo(1, steps=300)]
    log = logged.write(scratch / "log.jsonl", [it | {"stage": "sft"} for it in falling()] + lines)
    rows = carl("observe", log.name).out.splitlines()
    assert max(map(len, rows)) <= 80 and "\x1b" not in "".join(rows) and "[red]" in "".join(rows)
    titles = [row.split()[0] for row in rows if "  last " in row]
    assert titles == ["loss", "loss", "reward", "entropy", "phi"]
    top, *_, bottom = rows[4:8]
    assert top.startswith("       2┤") and top[9] != " " and len(top) < 20
    assert bottom.startswith("     0.1┤ ") and len(bottom) == 79


def test_a_trackio_project_by_name_and_run(carl, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path))
    with closing(sqlite3.connect(tmp_path / "mine.db")) as db, db:
        db.execute(
            "CREATE TABLE metrics (id INTEGER PRIMARY KEY, timestamp, run_name, step, metrics)"
        )
        for run, loss in (("early", 0.1), ("late", "NaN")):
            for line in [*falling(), {"step": 21, "loss": loss}]:
                row = run, run, line["step"], json.dumps({"loss": line["loss"]})
                db.execute("INSERT INTO metrics VALUES (NULL, ?, ?, ?, ?)", row)
    assert kinds(carl("observe", "mine", "--json").json["findings"]) == ["divergence"]
    chosen = carl("observe", "trackio:mine", "--run", "ear", "--json")
    assert kinds(chosen.json["findings"]) == ["healthy"]
    assert "late, early" in carl("observe", "mine", "--run", "x", "--json").error["hint"]


def test_one_of_our_runs(carl, project):
    grpo = {"method": "grpo", "steps": 3, "batch_size": 2, "group_size": 2, "max_new_tokens": 2}
    stages = [{"method": "sft", "steps": 2}, grpo]
    project(training={"stages": stages, "eval_every": 2}, eval={"gate": "none"})
    run = carl("train", "--json")
    seen = carl("observe", "--follow", "--json").json
    sft, grpo = (stage["curves"] for stage in seen["stages"])
    assert (seen["run_id"], seen["status"]) == (run.json["run_id"], "completed")
    assert (sft["eval_score"]["steps"], grpo["eval_score"]["steps"]) == ([0, 2], [2, 4, 5])
    assert grpo["phi"]["last"] == run.history[-1]["phi"]
    [cut] = [each for each in seen["findings"] if each["code"] == "carl.observe.truncation"]
    assert cut["message"].startswith("Stage 2 (grpo)") and "max_new_tokens" in cut["message"]


def test_following_says_a_problem_once_and_ends_with_the_training(scratch):
    logged.state(scratch / "out/checkpoint-20/trainer_state.json", falling(), 22)
    lines, events = falling(), []

    def train_on(event):
        events.append(event)
        if event.kind == "activity" and len(lines) < 22:
            lines.append({"step": len(lines) + 1, "loss": math.nan})
            logged.state(scratch / f"out/checkpoint-{len(lines)}/trainer_state.json", lines, 22)

    seen = gate.run("observe", {"source": "out", "follow": True}, Context(emit=train_on))
    assert (seen["step"], seen["status"]) == (22, "completed")
    assert [each.kind for each in events] == ["activity", "activity", "warning", "activity"]


def test_a_diagnosis_sends_only_numbers_and_its_failure_costs_no_finding(
    carl, observe, provider, monkeypatch
):
    for name, value in provider.environment("openai").items():
        monkeypatch.setenv(name, value)
    lines = [it | {"stage": f"private{it['step'] > 9}", "text": "private"} for it in falling()]
    provider.script(say("It is learning."), fail(400))
    seen = observe(lines, "--diagnose")
    assert seen["diagnosis"]["text"] == "It is learning."
    assert float(seen["diagnosis"]["cost"]["cost_usd"]) > 0
    sent = json.dumps(provider.requests)
    assert "private" not in sent and "log.jsonl" not in sent and "No sign of trouble" in sent
    for words in (["--diagnose"], ["--diagnose", "--max-budget-usd", "0.000001"]):
        again = observe(lines, *words)
        assert again["findings"] == seen["findings"] and again["diagnosis"]["error"]
    assert len(provider.requests) == 2


def test_an_agent_reads_only_within_the_project(agent, scratch, tmp_path):
    bot, outside = agent(), logged.state(tmp_path / "private/trainer_state.json", falling())
    (scratch / "out").mkdir()
    (scratch / "out/checkpoint-1").symlink_to(outside.parent)
    for source in (outside, "out", "trackio:any"):
        with pytest.raises(CarlError) as refused:
            bot.call("observe", source=source)
        assert refused.value.exit_code == 3
    log = logged.write(scratch / "log.jsonl", falling())
    assert bot.call("observe", source=log)["step"] == 20
    with pytest.raises(CarlError, match="never say that it has ended"):
        bot.call("observe", source=log, follow=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sqlite", "jsonl"])
def test_what_the_real_trackio_wrote(carl, tmp_path, monkeypatch, mode):
    for name in [name for name in os.environ if name.startswith("TRACKIO_")]:
        monkeypatch.delenv(name)
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in (quiet | {"TRACKIO_DIR": tmp_path, "TRACKIO_STORAGE_MODE": mode}).items():
        monkeypatch.setenv(name, str(value))
    code = """
import trackio
for name, end in (("good", 0.1), ("bad", float("nan"))):
    trackio.init("my project", name=name, auto_log_cpu=False, auto_log_gpu=False)
    for at, loss in enumerate([2 / step for step in range(1, 20)] + [end], 1):
        trackio.log({"train/loss": loss, "train/global_step": 10 * at})
    trackio.finish()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    for run, kind in (("good", "healthy"), ("bad", "divergence")):
        seen = carl("observe", "trackio:my project", "--run", run, "--json").json
        assert (seen["step"], kinds(seen["findings"])) == (200, [kind])
