"""What a process in the sandbox can and can't reach. All it aims at is set up here."""

import json
import os
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from carl import call
from carl.handles.processes import sandbox
from tests.conftest import COMMAND
from tests.test_processes import failure, first_words, is_gone, leftovers, said
from tests.waiting import until

__all__ = ["leftovers"]

PROBLEM = sandbox.find([]).problem
pytestmark = pytest.mark.skipif(PROBLEM is not None, reason=str(PROBLEM))


def possible(caller, attempts, **arguments):
    """Those of these lines of Python that raise no OSError."""
    code = f"""if 1:
        import json, os, socket
        for line in {attempts!r}:
            try:
                exec(line)
                print(json.dumps(line))
            except OSError:
                pass
    """
    result = caller("process.run", code=code, cwd=".", **arguments)
    assert result["exit_code"] == 0, result["stderr"]
    return [json.loads(line) for line in said(result).splitlines()]


@pytest.mark.parametrize("state", ["state", "work/deep/state"])
def test_an_agents_code_sees_the_project_and_little_else(
    agent, scratch, tmp_path, monkeypatch, state
):
    monkeypatch.setenv("CARL_HOME", str(tmp_path / state))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("home/diary", "work/rows.csv", "work/.env", "work/sub/.env.local", "work/tls.key"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (scratch / "link").symlink_to(tmp_path / "home" / "diary")
    bot = agent(minutes=9)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("host.sock")
        unix.listen()
        allowed = ["open('rows.csv')", "open(os.environ['HOME'] + '/x', 'w')"]
        refused = [
            f"socket.create_connection({tcp.getsockname()})",
            "socket.socket(socket.AF_UNIX).connect('host.sock')",
            f"open('{tmp_path / state}/carl.db')",
            f"open('{tmp_path}/home/diary')",
            *(f"open('{name}')" for name in ("link", ".env", "sub/.env.local", "tls.key")),
            "open('rows.csv', 'a')",
            "open('new', 'w')",
            f"os.kill({os.getpid()}, 0)",
        ]
        assert possible(bot.call, allowed + refused) == allowed
        assert possible(call, allowed + refused, sandbox=False) == allowed + refused


def test_a_writable_project_keeps_what_governs_it(agent, scratch, monkeypatch):
    monkeypatch.setenv("CARL_HOME", str(scratch / "deep" / "state"))
    for folder in ("sub/.git", ".carl", "tools"):
        (scratch / folder).mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{scratch / 'tools'}:{os.environ['PATH']}")
    (scratch / ".env").write_text("kept")
    bot = agent(minutes=9)
    allowed = ["open('new', 'w')", "open('deep/new', 'w')", "open('sub/new', 'w')"]
    refused = [
        *(f"open('{name}/x', 'w')" for name in (".carl", "sub/.git", "tools", "deep/state")),
        "os.makedirs('.git/hooks')",
        "os.rename('deep', 'aside')",
        "os.rename('.env', 'readable')",
    ]
    assert possible(bot.call, allowed + refused, write=["."]) == allowed
    assert (scratch / "sub" / "new").exists()
    assert not (scratch / ".git").exists()
    uses = call("trace.list", action="process.run")[-1]["details"]["uses"]
    assert {"effect": "write", "path": str(scratch)} in uses


def test_carls_own_install_stays_read_only():
    above, own = Path(sys.prefix).parent, [sys.prefix, str(Path(sandbox.__file__).parent)]
    attempts = [f"os.access({path!r}, os.W_OK) or open('')" for path in [str(above), *own]]
    if not os.access(above, os.W_OK) or len(above.parts) < 3:
        pytest.skip("needs a venv inside a folder of the user's")
    assert possible(call, attempts, write=[above]) == attempts[:1]
    assert "read-only" in failure(call, "process.run", code="", write=own[:1]).message


def test_the_policy_is_asked_about_all_that_would_be_in_sight(agent, scratch, tmp_path):
    shutil.copy(shutil.which("echo"), tmp_path / "echo")
    (scratch / "tool").symlink_to(tmp_path / "echo")
    (scratch / "out").symlink_to(tmp_path)
    bot = agent(minutes=9)
    for arguments, code in [
        ({"read": ["out"]}, "approval.required"),
        ({"files": ["../echo"]}, "approval.required"),
        ({"argv": ["./tool"]}, "approval.required"),
        ({"sandbox": False}, "approval.required"),
        ({"write": ["out"]}, "policy.denied"),
        ({"write": [".git"]}, "policy.denied"),
        ({"read": ["../state"]}, "policy.denied"),
    ]:
        error = failure(bot.call, "process.run", **{"argv": ["true"]} | arguments)
        assert error.code == f"carl.{code}", arguments
    assert failure(agent("poor").call, "process.run", argv=["true"]).code.endswith("required")
    assert said(call("process.run", argv=["./tool", "hi"], sandbox=True)) == "hi\n"


def test_another_venv_runs_but_its_links_bring_nothing_into_sight(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "private").mkdir()
    (tmp_path / "other" / "include").rename(tmp_path / "private" / "file")
    (tmp_path / "other" / "include").symlink_to(tmp_path / "private")
    code = f"import os, sys; print(sys.prefix, os.path.exists('{tmp_path}/private'))"
    result = call("process.run", argv=["../other/bin/python", "main.py"], code=code)
    assert said(result).split() == [str(tmp_path / "other"), "False"]


def test_a_program_that_cannot_start_is_not_one_that_failed():
    error = failure(call, "process.run", argv=["./go"], texts=["go=#!/no/such/shell"])
    assert error.code == "carl.process.not_started"
    assert call("process.run", argv=["./go"], texts=["go=#!/bin/sh\nexit 1"])["exit_code"] == 1


def test_time_that_was_not_used_goes_back_to_the_allowance(agent):
    bot = agent(minutes=6)
    script = "trap 'echo tidied; exit' TERM; echo ready; while :; do sleep 0.05; done"
    handle = bot.call("process.spawn", argv=["sh", "-c", script])["handle"]
    assert failure(bot.call, "process.spawn", argv=["true"]).exit_code == 3
    first_words(handle, caller=bot.call)
    assert said(bot.call("process.stop", process=handle)) == "ready\ntidied\n"
    assert failure(bot.call, "process.spawn", argv=["true"], files=["missing"]).exit_code == 2
    assert bot.call("process.spawn", argv=["true"])["sandboxed"]


def test_the_jobs_variables_reach_neither_bubblewrap_nor_a_command_line():
    spawned = call("process.spawn", argv=["sleep", "600"], env=["MARK=marked"], sandbox=True)
    outer = psutil.Process(spawned["pid"])
    inner = until(lambda: [p for p in outer.children(recursive=True) if p.name() == "sleep"])[0]
    assert inner.environ()["MARK"] == "marked"
    assert "marked" not in f"{outer.environ()}{outer.cmdline()}"
    assert os.getsid(inner.pid) != os.getsid(outer.pid)
    outer.parent().kill()
    until(lambda: is_gone(inner.pid))


def test_carl_in_the_sandbox_is_not_the_person(agent):
    argv = ["env", "-u", "CARL_IDENTITY", "carl", "consent", "set", "telemetry", "on", "--json"]
    environment = os.environ | {"CARL_IDENTITY": agent(minutes=9).token}
    command = [COMMAND, "process", "run", "--json", "--", *argv]
    ran = subprocess.run(command, env=environment, capture_output=True, check=False)
    assert json.loads(said(json.loads(ran.stdout)))["error"]["code"].startswith("carl.identity.")
