"""Steps: the chain in the core, and what the gate records."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import carl as api
from carl.runtime import database, trace
from carl.runtime.index import OPERATIONS
from carl_core import steps
from carl_core.errors import InputError, Refused
from carl_core.steps import Chain, Channel, Coherence, SchemaError, Step
from tests.conftest import COMMAND

KEY = "hf_" + "aB3" * 12


@pytest.fixture
def rows(scratch):
    (scratch / "rows.csv").write_text("question,answer\nOne?,1\nTwo?,2\n")


@pytest.fixture
def forward():
    before = steps.forward_to(None)
    yield steps.forward_to
    steps.forward_to(before)


def blocks():
    chain = Path(os.environ["CARL_HOME"], "ledger", "chain.jsonl")
    lines = chain.read_text().splitlines() if chain.exists() else []
    return [json.loads(line)["step"] for line in lines]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (Refused("carl.no", "No."), "denied"),
        (SchemaError("carl.bad", "Bad."), "schema_error"),
        (InputError("carl.bad", "Bad."), "error"),
        (ZeroDivisionError(KEY), "error"),
        (KeyboardInterrupt(), "error"),
    ],
)
def test_a_step_says_how_it_ended_and_the_fault_goes_on(fault, outcome):
    kept = []
    with pytest.raises(type(fault)), Chain(keep=kept.append).step("act", {"key": KEY}):
        raise fault
    assert [(step.action, step.outcome) for step in kept] == [("act", outcome)]
    assert KEY not in json.dumps(kept[0].to_dict())


def test_a_step_comes_back_from_the_database_as_it_was():
    kept = []
    with Chain(keep=kept.append).step("act", {"odd": "\ud800\x00", "nan": float("nan")}) as draft:
        draft.output = ["x" * 10**6] * 100
        draft.coherence = Coherence(0.5, 0.9, Channel(0.5, 0.4, 1, 0.2), "probe", "in", "out")
    trace.keep(kept[0])
    assert trace.find("last") == kept[0] == Step.from_dict(kept[0].to_dict())
    assert len(json.dumps(kept[0].to_dict())) < 10_000


def test_a_failing_forwarder_is_logged_and_breaks_nothing(rows, forward, caplog):
    seen = []

    def fail(step):
        seen.append(step.action)
        raise ConnectionError(f"refused {KEY}")

    forward(fail)
    assert api.call("data.check", file="rows.csv")["kept"] == 2
    assert seen == ["data.check"] == [step["action"] for step in api.call("trace.list")]
    assert "was not forwarded" in caplog.text and KEY not in caplog.text


def test_reads_leave_a_step_and_all_else_leaves_a_block_too(carl, rows):
    carl("data", "check", "rows.csv")
    carl("data", "check", "missing.csv")
    carl("data", "convert", "rows.csv", "--output", "out.jsonl")
    carl("data", "convert", "rows.csv", "--output", "out.jsonl")
    with pytest.raises(InputError, match="takes true or false as 'force', not str"):
        api.call("data.convert", file="rows.csv", force="no")
    found = carl("trace", "list", "--json").json
    assert [step["outcome"] for step in found] == ["ok", "error", "ok", "error", "schema_error"]
    assert blocks() == found[2:4]
    written = carl("trace", "show", found[2]["id"][:6], "--json").json
    assert written["details"]["uses"][1] == {"effect": "write", "path": written["output"]["output"]}
    assert carl("trace", "show", "last", "--json").json["id"] == found[-1]["id"]
    assert len(carl("trace", "list", "--outcome", "error", "--limit", "1", "--json").json) == 1
    assert carl("trace", "show", "zz", "--json").error["code"] == "carl.trace.not_found"


def test_python_callers_may_pass_paths_and_numbers(rows, scratch):
    done = api.call("data.convert", file=scratch / "rows.csv", output=Path("a.jsonl"), force=1)
    assert done["kept"] == 2


def test_no_secret_is_recorded(carl, scratch, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "correct-horse-battery")
    (scratch / "rows.csv").write_text(f"question,answer\n{KEY},correct-horse-battery\n")
    carl("data", "check", "rows.csv", "--system-prompt", KEY)
    carl("data", "convert", "correct-horse-battery.csv", "--output", "out.jsonl")
    token = carl("identity", "issue", "bot").out.strip()
    stored = b"".join(f.read_bytes() for f in (scratch.parent / "state").rglob("*") if f.is_file())
    assert b"[secret]" in stored
    assert not any(each.encode() in stored for each in (KEY, "correct-horse-battery", token))


def test_a_secret_typed_as_a_word_is_not_repeated(carl):
    done = carl("secret", "set", "KEY", "correct-horse", "--debug")
    assert (done.code, "stdin" in done.err, "correct-horse" in done.err) == (2, True, False)


def test_an_agents_text_stays_text(carl, agent):
    with pytest.raises(Refused):
        agent().call("data.check", file="/\x1b[2J[red]x\nOutcome   ok")
    for words in (("trace", "list"), ("trace", "show"), ("approval", "list")):
        out = carl(*words).out
        assert "\x1b" not in out and "\nOutcome   ok" not in out
    assert "[red]x\\nOutcome" in out


def test_a_killed_operation_still_gets_its_block(carl, scratch):
    (scratch / "rows.csv").write_text("completion,answer\n1,1\n")
    (scratch / "slow.py").write_text(
        "import pathlib, time\npathlib.Path('begun').touch()\ntime.sleep(60)\n"
    )
    with subprocess.Popen([COMMAND, "eval", "score", "rows.csv", "--scorer", "slow.py:f"]) as child:
        while child.poll() is None and not (scratch / "begun").exists():
            time.sleep(0.02)
        assert carl("ledger", "verify", "--json").json["blocks"] == 0
        child.send_signal(signal.SIGKILL)
    for _ in range(2):
        assert carl("ledger", "verify", "--json").json["blocks"] == 1
    (step,) = blocks()
    assert (step["action"], step["error"]["code"]) == ("eval.score", "carl.killed")


def test_a_kill_just_after_the_block_doesnt_double_it(carl, rows):
    script = (
        "import os, carl; from carl.runtime import recording\n"
        "recording._finish = lambda step: os._exit(9)\n"
        "carl.call('data.convert', file='rows.csv', output='a.jsonl')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert carl("ledger", "verify", "--json").json["blocks"] == 1
    assert [step["outcome"] for step in blocks()] == ["ok"]


def test_with_no_ledger_an_agent_is_stopped_and_the_person_is_warned(carl, rows, agent, scratch):
    bot, ledger = agent(), scratch.parent / "state" / "ledger"
    ledger.rename(scratch.parent / "aside")
    ledger.write_text("a file in the way")
    with pytest.raises(api.CarlError):
        bot.call("data.convert", file="rows.csv", output="bot.jsonl")
    assert carl("consent", "set", "telemetry", "on").code == 1
    done = carl("data", "convert", "rows.csv", "--output", "mine.jsonl")
    assert (done.code, "ledger can't be written" in done.err) == (0, True)
    assert [file.name for file in scratch.glob("*.jsonl")] == ["mine.jsonl"]
    assert not carl("consent", "show", "--json").json["telemetry"]


def test_a_database_of_the_first_format_is_carried_over(carl, scratch):
    (state := scratch.parent / "state").mkdir()
    with sqlite3.connect(state / "carl.db") as db:
        for statement in (*database.MIGRATIONS[0], "PRAGMA user_version = 1"):
            db.execute(statement)
        db.execute("INSERT INTO test_set_uses VALUES ('rows', 'run')")
    assert carl("run", "list").code == 0
    with database.transaction() as db:
        assert db.execute("SELECT * FROM test_set_uses").fetchall() == [("rows", "run")]
    assert trace.find("last").action == "run.list"
    assert (state / "carl.db").stat().st_mode & 0o777 == 0o600


def test_steps_carry_the_models_coherence(carl, project):
    project(data={"eval": "test.jsonl"}, training={"steps": 1}, eval={"max_new_tokens": 4})
    run = carl("train", "--json").json
    answer = carl("infer", "last", "3 1 2", "--max-new-tokens", "4", "--json").json
    trained, asked = (step["coherence"] for step in carl("trace", "list", "--json").json)
    assert (trained["phi"], asked["phi"]) == (run["gate"]["after"]["phi"], answer["phi"])
    assert trained["input_digest"] == run["gate"]["test_set"]
    assert 0 < trained["kuramoto_r"] <= 1


def test_every_operation_has_a_view():
    from carl.cli.render import VIEWS

    commands = {name for name, entry in OPERATIONS.items() if entry.command}
    assert commands - {*VIEWS} == set()


def test_the_trace_is_filtered_as_the_ledger_is(carl, rows, agent):
    agent().call("data.convert", file="rows.csv", output="a.jsonl")
    for flags in ("--actor agent", "--actor bot", "--action data.*", "--chain bot"):
        found = carl("trace", "list", "--json", *flags.split()).json
        assert [step["action"] for step in found] == ["data.convert"], flags
    assert max(map(len, carl("trace", "list", "--actor", "bot").out.splitlines())) <= 80


def test_a_damaged_database_doesnt_stop_the_persons_reads(carl, rows, scratch):
    carl("run", "list")
    (scratch.parent / "state" / "carl.db").write_text("damaged" * 100)
    done = carl("data", "check", "rows.csv")
    assert (done.code, "not yet in the record" in done.err) == (0, True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("identity.issue", {"name": "a", "project": "~no-such-user"}),
        ("data.convert", {"file": "rows.csv", "output": "a\0"}),
        ("trace.show", {"step": "\udcff"}),
        ("ledger.policy.check", {"effect": "network", "host": "\udcff"}),
    ],
)
def test_odd_text_is_the_callers_mistake(rows, name, arguments):
    with pytest.raises(InputError, match=r"The argument|is not a path"):
        api.call(name, **arguments)
