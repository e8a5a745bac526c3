import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import carl as api
from carl.cli.live import sparkline
from carl.runtime import extras, gate, registry
from carl.runtime.index import OPERATIONS
from carl.runtime.operation import Context, Event
from carl.runtime.project import find_project
from carl_core.errors import Refused
from tests.conftest import COMMAND


def make_run(folder, name="example"):
    fields = {"name": name, "model": "m", "method": "sft", "total_steps": 3}
    run = registry.create(folder, lambda run: None, **fields)
    run.update(status="completed")
    return run


@pytest.mark.parametrize("words", [[], ["--help"], ["help"], ["-h"]])
def test_help(carl, words):
    shown = carl(*words)
    assert shown.code == 0
    assert all(verb in shown.out for verb in ("demo", "train", "run"))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if OPERATIONS[name].command])
def test_every_operation_is_a_subcommand_with_json(carl, name):
    assert "--json" in carl(*name.split("."), "--help").out


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["trian"], "carl.usage.unknown_command", "Did you mean 'train'"),
        (["run", "lst"], "carl.usage.invalid", "list"),
        (["run"], "carl.usage.invalid", "command"),
        (["run", "show"], "carl.usage.invalid", "Missing"),
        (["train", "--modle", "x"], "carl.usage.invalid", "--model"),
        (["train"], "carl.config.invalid", "--model"),
        (["train", "--set", "steps"], "carl.config.invalid", "KEY=VALUE"),
        (["train", "--config", "no.yaml"], "carl.config.unreadable", "no.yaml"),
        (["train", "--model", "m", "--data", "no.csv"], "carl.data.unreadable", "no.csv"),
        (["run", "show", "last"], "carl.run.not_found", "carl train"),
        (["train a model for me"], "carl.usage.no_terminal", "-p"),
        (["-p", "hello"], "carl.llm.no_provider", "carl init"),
    ],
)
def test_a_users_mistake_is_exit_2_and_one_clear_error(carl, words, code, says):
    machine, human = carl(*words, "--json"), carl(*words)
    assert (machine.code, machine.error["code"]) == (2, code)
    assert says in f"{machine.error['message']} {machine.error['hint']}"
    if words != ["run"]:
        assert (human.code, human.out) == (2, "")
        assert machine.error["message"] in human.err
        assert "Traceback" not in human.err


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ("model.base=./nowhere", "carl.model.unavailable"),
        ("model.base=.", "carl.model.unavailable"),
        ("model.lora.targets=[q_proj, qproj]", "carl.config.invalid"),
        ("eval.scorer=missing.py:f", "carl.scorer.invalid"),
        ("eval.scorer=numeric", "carl.data.too_few_rows"),
        ("data.columns.prompt=promt", "carl.data.columns"),
    ],
)
def test_mistakes_that_show_only_against_the_model_or_data(carl, project, setting, code):
    run = carl("train", "--json", "--set", setting)
    assert (run.code, run.error["code"]) == (2, code)


def test_debug_shows_the_traceback(carl):
    assert "Traceback" in carl("--debug", "train").err


def test_a_missing_extra_prints_the_command_that_installs_it(carl, project, monkeypatch):
    monkeypatch.setitem(extras.EXTRAS, "train", ("no_such_module",))
    error = carl("train", "--json").error
    assert error["code"] == "carl.extra.missing"
    assert "pip install" in error["hint"]
    assert "[train]" in error["hint"]


@pytest.mark.parametrize("words", [["--help"], ["run", "list", "--json"], ["run", "show", "last"]])
def test_light_commands_import_nothing_heavy(words, scratch):
    make_run(scratch)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "carl", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "pydantic", "anthropic", "transformers"}


def test_runs_are_found_by_prefix_or_last_from_any_subfolder(carl, scratch, monkeypatch):
    (scratch / ".carl").mkdir()
    (scratch / "deep").mkdir()
    runs = [make_run(scratch) for _ in range(17)]
    monkeypatch.chdir(scratch / "deep")
    assert [r["run_id"] for r in carl("run", "list", "--json").json] == [r.id for r in runs[::-1]]
    assert carl("run", "show", "last", "--json").json["run_id"] == runs[-1].id
    assert carl("run", "show", runs[3].id[:8], "--json").json["run_id"] == runs[3].id
    shared = max((run.id[0] for run in runs), key=[run.id[0] for run in runs].count)
    assert carl("run", "show", shared, "--json").error["code"] == "carl.run.ambiguous"


def test_projects_keep_their_runs_apart_and_may_move(carl, scratch, monkeypatch):
    outside = make_run(scratch)
    (scratch / "a" / ".carl").mkdir(parents=True)
    inside = make_run(scratch / "a")
    shutil.move(scratch / "a", scratch / "b")
    monkeypatch.chdir(scratch / "b")
    (listed,) = carl("run", "list", "--json").json
    assert listed["run_dir"] == str(scratch / "b" / ".carl" / "runs" / inside.id)
    assert {r["run_id"] for r in carl("run", "list", "--all", "--json").json} == {
        inside.id,
        outside.id,
    }


def test_the_home_folder_is_never_a_project(scratch, monkeypatch):
    (scratch / "carl.yaml").touch()
    assert find_project(scratch) == scratch
    monkeypatch.setenv("HOME", str(scratch))
    assert find_project(scratch) is None


def test_a_damaged_or_newer_run_is_reported_and_hides_no_other(carl, scratch):
    good, damaged, newer = (make_run(scratch) for _ in range(3))
    (damaged.path / "run.json").write_text("{")
    newer.update(format=99)
    listed = carl("run", "list", "--json")
    assert [run["run_id"] for run in listed.json] == [good.id]
    assert damaged.id in listed.err
    assert carl("run", "show", newer.id, "--json").error["code"] == "carl.format.too_new"


def test_a_newer_database_is_refused(carl, tmp_path):
    carl("run", "list")
    db = sqlite3.connect(tmp_path / "state" / "carl.db")
    assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    db.execute("PRAGMA user_version = 99")
    db.close()
    assert carl("run", "list", "--json").error["code"] == "carl.format.too_new"


def test_many_processes_share_a_new_database():
    def list_runs(_):
        return subprocess.run([COMMAND, "run", "list", "--json"], capture_output=True, text=True)

    with ThreadPoolExecutor(8) as pool:
        assert [json.loads(done.stdout) for done in pool.map(list_runs, range(8))] == [[]] * 8


def test_text_is_never_markup_or_an_escape(carl, scratch):
    text = "[red]x[/red]\x1b[2J"
    make_run(scratch, text).log(Event("info", text))
    for words in (["list"], ["show", "last"], ["logs", "last"], ["logs", "last", "--follow"]):
        out = carl("run", *words).out
        assert "[red]x[/red]\\x1b[2J" in out
        assert "\x1b" not in out


def test_logs_tail(carl, scratch):
    run = make_run(scratch)
    for word in "abc":
        run.log(Event("info", word))
    assert [e["message"] for e in carl("run", "logs", "last", "--tail", 2, "--json").json] == [
        "b",
        "c",
    ]


@pytest.mark.parametrize(
    "words", [["run", "list"], ["run", "logs", "last", "--follow"], ["--version"]]
)
def test_a_closed_pipe_is_quiet(scratch, words):
    make_run(scratch).log(Event("info", "hello"))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([COMMAND, *words], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_effects_follow_from_the_arguments_and_a_check_can_refuse(project):
    seen = []

    def refuse(request):
        seen.append(request.effects)
        raise Refused("carl.test", "No.")

    for arguments in (
        {},
        {"dry_run": True},
        {"dry_run": True, "no_estimate": True},
        {"settings": ["training.rewards=r.py:f"]},
        {"model": "a/b"},
    ):
        with pytest.raises(Refused):
            gate.run("train", arguments, Context(), [refuse])
    usual = {"read", "write", "train"}
    assert seen == [usual, {"read", "train"}, {"read"}, usual | {"exec"}, usual | {"network"}]
    assert api.call("run.list") == []


def test_the_python_api_prints_nothing_and_raises_carl_errors(project, capfd):
    events = []
    capfd.readouterr()
    result = api.call("train", settings=["training.steps=2"], on_event=events.append)
    assert [event.data["step"] for event in events if event.kind == "step"] == [1, 2]
    assert api.call("run.show", run="last") == result
    assert capfd.readouterr() == ("", "")
    with pytest.raises(api.CarlError, match="no argument 'id'"):
        api.call("run.show", id="last")


def test_the_demo_can_be_copied_but_never_over_a_file(carl, scratch):
    assert carl("demo", "--copy-to", "mine").code == 0
    assert (scratch / "mine" / "tickets.csv").is_file()
    assert carl("demo", "--copy-to", "mine").code == 2


def test_sparklines_fit_the_whole_series():
    assert sparkline([0, 1, 0.43], 10) == "▁█▄"
    assert sparkline(range(800), 8) == "▁▂▃▄▅▆▇█"
    assert sparkline([2, 2], 8) == "▅▅"
