"""The queue and the heartbeat, with notes of commands."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from carl.autonomy import leases
from carl.autonomy.heartbeat import beating
from carl.runtime import database, gate, trace
from carl.runtime.database import transaction
from carl.runtime.project import user_state
from carl_core.errors import CarlError
from tests.noting import BRIEF, add, beat, kill, show, until
from tests.noting import heartbeats as heartbeats
from tests.noting import here as here

WAITS = """\
import pathlib, sys, time
with open("began", "a") as file:
    file.write("x")
while not pathlib.Path("go").exists():
    time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def rows(scratch):
    (scratch / ".carl").mkdir()
    (scratch / "a.csv").write_text("prompt,answer\nhello,world\n")


@pytest.fixture
def waiting(scratch):
    """A command that marks each of its starts, and runs until there is a file named go."""
    (scratch / "waits.py").write_text(WAITS)
    yield f"/process run --no-sandbox -- {sys.executable} waits.py"
    (scratch / "go").touch()


def starts():
    return len(Path("began").read_text()) if Path("began").exists() else 0


def claim(heartbeat="one"):
    with transaction() as db:
        return leases.claim(db, Path.cwd().as_uri(), heartbeat)


def test_commands_run_in_order_with_no_model(carl):
    added = carl("queue", "add", "/data check a.csv /run list", "--json")
    assert "No heartbeat is running" in added.err and added.json["heartbeat"] is False
    urgent, broken = add("/data check a.csv", priority=3), add("/data check no.csv /run list")
    done = carl("heartbeat", "run", "--until-empty", "--json")
    assert [each["id"] for each in done.json["worked"]] == [urgent, added.json["id"], broken]
    note = show(added.json["id"])
    assert (note["status"], note["result"]["steps"][0]["result"]["kept"]) == ("done", 1)
    assert [each["status"] for each in show(broken)["result"]["steps"]] == ["failed", "skipped"]
    assert "no.csv" in carl("queue", "list").out and "hello" in carl("queue", "show", urgent).out
    assert [it.details["status"] for it in trace.steps(action="note.end")] == [
        *("done", "done", "failed")
    ]


@pytest.mark.parametrize(
    ("text", "action", "cap"),
    [
        ("/hypothesize --run last", "hypothesize", "0.250000"),
        ("/hypothesize --run last --max-budget-usd 0.1", "hypothesize", "0.1"),
        ("/infer --propose-hypothesis", "infer", "0.250000"),
        ("/infer last Hello", "infer", None),
    ],
)
def test_a_command_that_consults_a_chat_model_is_held_to_the_notes_cap(here, text, action, cap):
    add(text, max_budget_usd="0.25")
    beat()
    assert trace.steps(action=action)[0].input.get("max_budget_usd") == cap


def test_retry_goes_on_from_the_command_that_failed(here, carl, scratch):
    id = add("/data convert a.csv --output b.jsonl /data check later.csv")
    assert beat()["status"] == "failed"
    (scratch / "later.csv").write_text("prompt,answer\na,b\n")
    assert carl("queue", "retry", id[:6]).code == 0
    assert beat()["status"] == "done" and len(trace.steps(action="data.convert")) == 1
    assert carl("queue", "retry", id, "--json").error["code"] == "carl.queue.wrong_state"
    add("/run list")
    assert carl("queue", "clear", "--json").json == {"archived": 1}
    assert carl("queue", "clear", "--all", "--json").json == {"archived": 1}
    assert carl("queue", "status").out == "2 archived\n"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("/trian", "Did you mean '/train'"),
        ("/run list /secret set KEY", "can't run unattended"),
        ("/ask hello", "can't run unattended"),
        ("/heartbeat stop", "can't run unattended"),
    ],
)
def test_a_note_that_cannot_run_fails_with_the_reason(here, text, why):
    add(text)
    note = beat()
    assert note["status"] == "failed" and why in note["result"]["summary"]
    assert not trace.steps(action="run.list")


def test_last_is_the_notes_own_run(here, project, scratch):
    project(training=BRIEF, eval={"max_new_tokens": 2})
    id = add("/train /data check later.csv /run show last")
    own = beat()["result"]["steps"][0]["result"]["run_id"]
    gate.call("train")
    (scratch / "later.csv").write_text("prompt,answer\na,b\n")
    gate.call("queue.retry", note=id)
    assert beat()["result"]["steps"][2]["result"]["run_id"] == own


def test_a_slip_is_pointed_out_at_once(carl):
    assert "the note will fail" in carl("queue", "add", "/data chekc a.csv").err


@pytest.mark.parametrize(
    "words",
    [
        ("add", " "),
        ("add", "x", "--max-minutes", "0"),
        ("add", "x", "--max-minutes", "nan"),
        ("add", "x", "--max-budget-usd", "lots"),
        ("add", "x", "--priority", "99999999999999999999"),
        ("list", "--status", "lost"),
        ("show", "ffff"),
        ("answer", "last", "yes"),
    ],
)
def test_bad_input_adds_nothing(carl, words):
    done = carl("queue", *words, "--json")
    assert done.code == 2 and done.error["hint"] and gate.call("queue.list") == []


def test_an_agents_commands_have_only_its_rights(here, agent, scratch):
    bot = agent(can=["queue.*", "data.check", "process.run"])
    mine = add("/data check a.csv")
    denied = bot.call("queue.add", text="/file write x.txt --text hello")["id"]
    asks = bot.call("queue.add", text=f"/process run --no-sandbox -- {sys.executable} -V")["id"]
    assert beat(denied)["result"]["error"]["code"] == "carl.gate.capability"
    assert show(asks)["waiting"]["for"] == "approval" and not (scratch / "x.txt").exists()
    assert bot.call("queue.show", note=mine)["result"] is None
    for name, given in [
        ("queue.approve", {"note": asks}),
        ("queue.retry", {"note": mine}),
        ("queue.add", {"text": "x", "max_budget_usd": "500"}),
    ]:
        with pytest.raises(CarlError) as refused:
            bot.call(name, **given)
        assert refused.value.exit_code == 3
    gate.call("queue.reject", note="last")
    assert beat(asks)["status"] == "failed"
    gate.call("queue.retry", note=asks)
    assert beat(asks)["status"] == "waiting"
    gate.call("queue.approve", note="last")
    assert beat(asks)["status"] == "done"
    late = bot.call("queue.add", text="/data check a.csv")["id"]
    gate.call("identity.revoke", identity="bot")
    assert "revoked" in beat(late)["result"]["summary"]


def test_no_two_claims_get_one_note():
    ids = [add(f"note {at}", priority=at % 3) for at in range(24)]
    assert claim().id == ids[2]
    with ThreadPoolExecutor(4) as pool:
        taken = [*pool.map(claim, map(str, range(30)))]
    assert sorted(each.id for each in taken if each) == sorted({*ids} - {ids[2]})


def test_a_lease_that_lapses_is_taken_back_until_the_note_has_failed_too_often():
    id, key = add("/run list"), Path.cwd().as_uri()
    for _ in range(leases.MOST_FAILURES):
        lost = claim()
        with transaction() as db:
            assert not leases.take_back(db, key, ["one"])
            db.execute("UPDATE notes SET due = 0")
            assert leases.take_back(db, key, ["one"])
        assert not leases.renew(lost)
    note = show(id)
    assert note["status"] == "failed" and "5 times in a row" in note["result"]["summary"]


def test_adding_and_claiming_do_no_more_work_in_a_long_queue(monkeypatch):
    def instructions():
        counted, connect = [], sqlite3.connect

        def counting(*given, **more):
            connection = connect(*given, **more)
            connection.set_progress_handler(lambda: counted.append(1), 1)
            return connection

        with monkeypatch.context() as patched:
            patched.setattr(sqlite3, "connect", counting)
            with ThreadPoolExecutor(1) as fresh:
                fresh.submit(add, "one more").result()
                one = beating.Beating(gate.Context(), Path.cwd(), {}, until_empty=False)
                fresh.submit(one._enrol).result()
                assert fresh.submit(one._next).result()
        return len(counted)

    add("first")
    instructions()
    short = instructions()
    with transaction() as db:
        db.execute(
            """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
            INSERT INTO notes (id, project, status, priority, record)
            SELECT printf('%016x', i), project, iif(i % 2, 'queued', 'done'), i % 7, record
            FROM n, (SELECT * FROM notes LIMIT 1)"""
        )
    assert 0 < instructions() < 1.2 * short


def test_a_brief_database_error_ends_nothing(here, carl, monkeypatch):
    id, faults = add("/data check a.csv"), iter([True, False, False, False, True])

    def flaky():
        if next(faults, False):
            raise CarlError("carl.database.unavailable", "The database is locked.")
        return transaction()

    monkeypatch.setattr(beating, "transaction", flaky)
    monkeypatch.setattr(beating, "IDLE_SECONDS", 0.01)
    done = carl("heartbeat", "run", "--until-empty")
    assert done.code == 0 and done.err.count("Trying again") == 2
    assert show(id)["status"] == "done"


def test_notes_of_the_earlier_format_are_worked(here, tmp_path, scratch):
    (tmp_path / "state").mkdir()
    record = {"format": 1, "content": "/data check a.csv", "result": None, "created": 1.0}
    record |= {"author": "person:me", "identity": None, "cwd": str(scratch)}
    with sqlite3.connect(user_state() / "carl.db") as db:
        for statement in (it for each in database.MIGRATIONS[:3] for it in each):
            db.execute(statement)
        db.execute("PRAGMA user_version = 3")
        db.execute(
            "INSERT INTO notes (id, project, status, priority, record) VALUES (?, ?, ?, ?, ?)",
            ("ab" * 8, scratch.as_uri(), "queued", 2, json.dumps(record)),
        )
    db.close()
    assert gate.call("heartbeat.status")["from_before"] == 1
    note = beat()
    assert (note["status"], note["priority"], note["author"]) == ("done", 2, "person:me")
    assert note["ask_first"]


PAYS = """\
import os, signal, sys
from carl.autonomy import notes
from carl.autonomy.once import once
from carl.runtime import index
from carl.runtime.database import transaction
from carl.runtime.operation import Context, operation
from carl_core.errors import CarlError
from carl_core.steps import Chain

@operation({"spend"})
def pay(context: Context):
    with open("paid", "a") as file:
        file.write("x")
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"receipt": 1}

index.OPERATIONS["pay"], load = index.OPERATIONS["push"], index.load
index.load = lambda name: pay if name == "pay" else load(name)
with transaction() as db:
    (note,) = notes.select(db, "1")
try:
    print(once(note, "pay", {}, Context(call_id=sys.argv[2], chain=Chain(note.id))).value)
except CarlError as error:
    print(error.message)
"""


def test_a_payment_is_not_made_again_after_a_kill(scratch):
    def pay(how, call):
        words = [sys.executable, "-c", PAYS, how, f"{id}.{call}"]
        said = subprocess.run(words, capture_output=True, text=True, check=False).stdout
        return said, len((scratch / "paid").read_text())

    id = add("pay")
    assert pay("whole", 0) == pay("whole", 0) == ("{'receipt': 1}\n", 1)
    assert pay("killed", 1) == ("", 2)
    assert pay("whole", 1) == ("pay was cut off, and may or may not have taken effect.\n", 2)


def test_a_dead_heartbeats_note_is_taken_back_and_a_cancel_stops_it(heartbeats, waiting):
    id = add(f"/data convert a.csv --output b.jsonl {waiting}")
    first = heartbeats()
    until(starts)
    assert gate.call("heartbeat.status")["heartbeats"][0]["note"] == id
    kill(first)
    second = heartbeats("--until-empty")
    until(lambda: starts() == 2)
    assert len(trace.steps(action="data.convert")) == 1
    gate.call("queue.cancel", note=id)
    assert second.wait(60) == 0 and show(id)["status"] == "archived"


@pytest.mark.slow
def test_two_heartbeats_share_a_queue(heartbeats):
    ids = [add(f"/data convert a.csv --output {at}.jsonl") for at in range(12)]
    both = [heartbeats("--until-empty") for _ in range(2)]
    worked = [[it["id"] for it in json.loads(each.stdout.read())["worked"]] for each in both]
    assert all(worked) and sorted(worked[0] + worked[1]) == sorted(ids)
    assert gate.call("queue.status")["done"] == len(trace.steps(action="data.convert")) == 12


@pytest.mark.slow
def test_start_stop_and_the_time_cap(carl, waiting, scratch):
    id = add(waiting)
    started = carl("heartbeat", "start", "--json").json
    try:
        assert started["started"] and os.getsid(started["pid"]) != os.getsid(0)
        assert carl("heartbeat", "start", "--json").json["pid"] == started["pid"]
        until(starts)
        assert "running" in carl("heartbeat", "status").out
    finally:
        stopped = carl("heartbeat", "stop", "--json").json
    assert (stopped["running"], show(id)["status"], show(id)["failures"]) == (False, "queued", 0)
    gate.call("queue.cancel", note=id)
    add(waiting, max_minutes=0.05)
    assert beat()["result"]["error"]["code"] == "carl.budget.out_of_time"
    (scratch / "go").touch()
    gate.call("queue.retry", note="last", max_minutes=5)
    assert beat()["status"] == "done"


@pytest.mark.slow
def test_a_note_that_keeps_killing_its_process_fails(heartbeats, waiting):
    add(waiting)
    heartbeat = heartbeats("--until-empty")
    for count in range(1, leases.MOST_FAILURES + 1):
        until(lambda count=count: starts() == count)
        heartbeat.children()[0].kill()
    assert heartbeat.wait(60) == 0
    assert "5 times in a row. Its process was ended by a signal" in show()["result"]["summary"]


@pytest.mark.slow
def test_a_database_that_is_really_locked_only_delays_the_heartbeat(heartbeats):
    heartbeat = heartbeats()
    until(lambda: gate.call("heartbeat.status")["running"])
    other = sqlite3.connect(user_state() / "carl.db", isolation_level=None)
    other.execute("BEGIN EXCLUSIVE")
    time.sleep(database.BUSY_SECONDS + 3)
    other.close()
    id = add("/data check a.csv")
    until(lambda: show(id)["status"] == "done")
    heartbeat.send_signal(signal.SIGTERM)
    heartbeat.wait(30)
    assert not gate.call("heartbeat.status")["running"]
