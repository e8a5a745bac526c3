"""The ways in that need no terminal: `carl -p` and `carl flow`; and how words are routed."""

import io
import json
import os
import re
import subprocess
import sys

import pytest

from carl.cli import terminal
from carl.cli.router import route
from tests.conftest import COMMAND
from tests.provider_server import call, say
from tests.test_cli import make_run


@pytest.mark.parametrize(
    ("typed", "kind", "words"),
    [
        ("hi", "repl", ["chat", "--", "hi"]),
        ("hello", "repl", ["chat", "--", "hello"]),
        ("thanks", "repl", ["chat", "--", "thanks"]),
        ("trim my data", "repl", ["chat", "--", "trim my data"]),
        ("help me out", "repl", ["chat", "--", "help me out"]),
        ("chat trian", "repl", ["chat", "--", "trian"]),
        ("-c --model m", "repl", ["chat", "--session", "last", "--model", "m"]),
        ("--model m -p why so", "command", ["ask", "--model", "m", "--", "why so"]),
        ("-p train -c", "command", ["ask", "--session", "last", "--", "train"]),
        ("ask --attach -c -- -p", "command", ["ask", "--attach", "-c", "--", "-p"]),
    ],
)
def test_words_are_routed(typed, kind, words):
    assert route(typed.split()) == (kind, words)


@pytest.mark.parametrize(
    "typed", ["evl", "runs list", "trian --dry-run", "data.check", "hlep", "help trian"]
)
def test_a_slip_is_no_prompt(carl, typed):
    slip = carl(*typed.split())
    assert (slip.code, "Did you mean" in slip.err) == (2, True)


@pytest.mark.parametrize("typed", ["chat", "-c", "hello there", "session resume"])
def test_without_a_terminal_the_repl_names_the_flag(carl, typed):
    refused = carl(*typed.split())
    assert (refused.code, refused.out, "carl -p" in refused.err) == (2, "", True)


def test_only_the_answer_is_on_stdout(carl, provider):
    provider.script(call("run_list", text="Looking."), say("None\tyet.\x1b[2J"))
    answered = carl("-p", "any runs?")
    assert (answered.code, answered.out) == (0, "None\tyet.\\x1b[2J\n")
    assert "> run list\n" in answered.err
    assert not any(noise in answered.err for noise in ("Looking", "Thinking", "\n\n"))


def test_a_silent_pipe_is_left_out_and_piped_text_alone_is_the_prompt(carl, provider, monkeypatch):
    provider.otherwise = say("Yes.")
    monkeypatch.setattr(terminal, "PATIENCE", 0)
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "w"):
        monkeypatch.setattr(sys, "stdin", stdin)
        answered = carl("-p", "there?")
    assert (answered.out, "--attach -" in answered.err) == ("Yes.\n", True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("from a pipe".encode("utf-16"))))
    assert carl("-p").code == 0
    assert "from a pipe" in json.dumps(provider.requests[-1]["messages"])


def test_a_flow_takes_quotes_and_absolute_paths(carl, scratch):
    (scratch / "a b.csv").write_text("prompt,answer\na,b\n")
    steps = f"/data convert {scratch}/a\\ b.csv /queue add '/status' /sticky go on /queue.list"
    flowed = carl("flow", steps, "--json")
    rows, _, _, notes = (step["result"] for step in flowed.json["steps"])
    assert (flowed.code, flowed.json["ok"], rows[0]["answer"]) == (0, True, "b")
    assert [note["content"] for note in notes] == ["/status", "go on"]
    listed = carl("flow", "--list", "/train", "--data", "/data", "/status", "--json").json
    assert [step["command"] for step in listed] == ["/train --data /data", "/status"]
    assert "/data check" in carl("flow", "--list").out


@pytest.mark.parametrize(
    "rest", ["/run lst", "/trian", "/train --modle x", "/queue add 'a", "/run"]
)
def test_a_flow_is_parsed_whole_before_it_runs(carl, rest):
    assert carl("flow", f"/queue add first {rest}", "--json").error["code"].startswith("carl.usage")
    assert carl("queue", "list", "--json").json == []


def test_a_flow_stops_at_a_failure_unless_told_otherwise(carl, scratch):
    make_run(scratch).update(status="gate_failed")
    steps = "/run wait last /data check no.csv /queue add last"
    stopped = carl("flow", steps, "--json")
    assert [it["status"] for it in stopped.json["steps"]] == ["failed", "skipped", "skipped"]
    assert (stopped.code, stopped.json["steps"][0]["result"]["status"]) == (3, "gate_failed")
    went_on = carl("flow", steps, "--keep-going", "--json")
    assert (went_on.code, [it["exit_code"] for it in went_on.json["steps"]]) == (3, [3, 2, 0])
    assert went_on.json["steps"][1]["error"]["code"] == "carl.data.unreadable"
    shown = carl("flow", "/queue list /data check no.csv /status")
    assert (shown.code, "last" in shown.out, "1 skipped" in shown.err) == (2, True, True)


def test_a_step_takes_json_and_a_sentence(carl):
    shown = carl("flow", "/sticky don't stop /queue add it's late /queue list --json").out
    notes = json.loads(shown.splitlines()[-1])
    assert [note["content"] for note in notes] == ["don't stop", "it's late"]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("train it", 'carl "train it ..."'),
        ("run the demo", 'carl "run the demo ..."'),
        ("commit keep it short", "goes in quotes"),
        ("help me", "carl -p 'help me'"),
        ("config get device", "carl config show"),
        ("config set max_budget_usd -1.5", "carl.settings.invalid"),
        ("env --dataset tikets.csv", "Did you mean tickets.csv?"),
    ],
)
def test_a_refusal_says_what_to_type(carl, scratch, typed, advice):
    (scratch / "tickets.csv").touch()
    refused = carl(*typed.split())
    assert (refused.code, advice in refused.err) == (2, True), refused.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("typed", "code", "faults"),
    [
        ("run list --json >/dev/full", 1, ["carl.io.failed"]),
        ("run show no --json >/dev/full", 2, ["carl.run.not_found", "carl.io.failed"]),
        ("run list --json >&-", 0, []),
        ("run show no 2>&-", 2, []),
        ("run show no 2>/dev/full", 2, []),
    ],
)
def test_a_stream_that_is_full_or_closed(typed, code, faults):
    done = subprocess.run(f"{COMMAND} {typed}", shell=True, capture_output=True, text=True)
    assert (done.returncode, re.findall(r"\[(carl.*)\]", done.stderr)) == (code, faults)
    assert "Error" not in done.stderr


def test_ctrl_c_while_the_command_is_being_imported():
    code = """
import os, signal, sys
# A suite that runs in the background has inherited an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, of: of[:1] == ("carl.cli.router",) and os.kill(os.getpid(), 2))
import carl.__main__
"""
    done = subprocess.run([sys.executable, "-c", code, "--json"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
    assert json.loads(done.stdout)["error"]["code"] == "carl.interrupted"


def test_every_operation_loads_without_the_extras():
    code = """
import sys
from carl.runtime import index
from carl.runtime.extras import EXTRAS
sys.modules.update({module: None for modules in EXTRAS.values() for module in modules})
for name in index.OPERATIONS:
    index.load(name).parameters
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
