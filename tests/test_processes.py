"""Process handles, with or without bubblewrap."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from carl import CarlError, call
from carl.handles.processes import process, running, sandbox
from carl.handles.processes.job import Job
from carl.handles.processes.supervisor import family
from carl.runtime import children, gate
from carl.runtime.operation import Context
from carl.train import provenance
from carl_core import redaction
from tests.conftest import COMMAND
from tests.waiting import until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
# It leaves its session and its parent, says who it is, and stays.
RUNAWAY = "(setsid sh -c 'echo $$; exec sleep 600' &)"


@pytest.fixture(autouse=True)
def leftovers(tmp_path, monkeypatch):
    """Where scratch folders go. None may outlast its process."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    running.VAULT.close()
    until(lambda: not list(folder.glob("carl-process-*")))


@pytest.fixture
def no_bubblewrap(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in ("sh", "env", "rm", "cat"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    return folder


def python(code):
    return [sys.executable, "-S", "-c", code]


def said(result):
    return result["stdout"]["preview"]


def first_words(handle, count=1, caller=call):
    def words():
        found = said(caller("process.poll", process=handle)).split()
        return len(found) >= count and found

    return until(words)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failure(caller, name, **arguments):
    with pytest.raises(CarlError) as raised:
        caller(name, **arguments)
    return raised.value


def test_words_reach_the_program_as_they_are_and_its_output_outlasts_the_command(carl, scratch):
    words = ["a b", "$(touch made)", "*", "--json", "\x1b[2J[red]"]
    script = 'printf "%s|" "$@"; cat >&2; exit 7'
    ran = carl("process", "run", "--json", "--stdin", "in", "--", "sh", "-c", script, "sh", *words)
    assert (ran.code, ran.json["status"], ran.json["exit_code"]) == (1, "exited", 7)
    assert (said(ran.json), ran.json["stderr"]["preview"]) == ("|".join(words) + "|", "in")
    assert (ran.json["limits"]["timeout"], ran.json["cwd"]) == (300, str(scratch))
    assert not list(scratch.iterdir())
    running.VAULT.close()
    assert "a b|$(touch made)" in carl("handle", "head", ran.json["stdout"]["handle"]).out

    shown = carl("process", "run", "--", "echo", words[-1])
    assert (shown.code, shown.out.splitlines()[0]) == (0, "\\x1b[2J[red]")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ({"argv": "echo hi"}, "usage.invalid", "a list"),
        ({"argv": ["echo hi | wc"]}, "process.shell_string", "no shell"),
        ({"argv": []}, "usage.invalid", "nothing to run"),
        ({"argv": ["no-such-program"]}, "process.no_program", "no-such-program"),
        ({"argv": ["./plain.txt"]}, "process.no_program", "plain.txt"),
        ({"argv": ["./headless"]}, "process.not_started", "headless"),
        ({"argv": ["echo", "a\0b"]}, "usage.invalid", "NUL"),
        ({"timeout": float("nan")}, "usage.invalid", "timeout"),
        ({"memory_mb": 0}, "usage.invalid", "memory_mb"),
        ({"env": ["CARL_IDENTITY="]}, "usage.invalid", "CARL_IDENTITY"),
        ({"env": ["A"]}, "usage.invalid", "no `=`"),
        ({"texts": ["../out=x"]}, "usage.invalid", "../out"),
        ({"keep": ["/etc/*"]}, "usage.invalid", "/etc/*"),
        ({"files": ["missing"]}, "usage.invalid", "missing"),
        ({"files": ["plain.txt", "./plain.txt"]}, "usage.invalid", "Two of the files"),
        ({"files": ["."], "texts": ["work/link=x"]}, "usage.invalid", "through a link"),
        ({"read": ["../state"]}, "usage.invalid", "state"),
        ({"cwd": "plain.txt"}, "usage.invalid", "no folder"),
        ({"secrets": ["A=unknown"]}, "handle.not_found", "unknown"),
    ],
)
def test_bad_input_is_named(scratch, arguments, code, words):
    (scratch / "plain.txt").write_text("kept")
    (scratch / "link").symlink_to(scratch / "plain.txt")
    (scratch / "headless").write_text("echo hi")
    (scratch / "headless").chmod(0o700)
    error = failure(call, "process.run", **{"argv": ["true"], "sandbox": False} | arguments)
    assert (error.code, words in error.message) == (f"carl.{code}", True)
    assert (scratch / "plain.txt").read_text() == "kept"


def test_the_plain_function_refuses_a_string_too():
    with pytest.raises(CarlError, match="no shell"):
        Job("echo hi")
    assert said(running.run(Context(), Job(["echo", "hi"]))) == "hi\n"


def test_spawn_poll_wait_list_and_stop():
    script = "trap 'echo tidied; exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    handle = call("process.spawn", argv=["sh", "-c", script])["handle"]
    assert first_words(handle) == ["ready"]
    assert call("process.wait", process=handle[:14], timeout=0.01)["status"] == "running"
    assert [(each["handle"], each["status"]) for each in call("process.list")] == [
        (handle, "running")
    ]
    stopped = call("process.stop", process="last")
    assert (stopped["status"], stopped["exit_code"]) == ("stopped", 3)
    assert said(stopped) == "ready\ntidied\n"
    assert call("process.stop", process=handle) == call("process.wait", process=handle) == stopped


@on_linux
@pytest.mark.parametrize("status", ["exited", "timed_out", "stopped"])
def test_nothing_that_it_started_is_left(status, scratch):
    script = f"{RUNAWAY}; sleep 600 & echo $!; until [ -e go ]; do sleep 0.02; done"
    timeout = 1 if status == "timed_out" else 300
    handle = call("process.spawn", argv=["sh", "-c", script], timeout=timeout)["handle"]
    pids = first_words(handle, 2)
    if status == "exited":
        (scratch / "go").touch()
    ended = call("process.stop" if status == "stopped" else "process.wait", process=handle)
    assert ended["status"] == status
    assert all(map(is_gone, pids))


@on_linux
@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_everything_ends_with_carl(number, scratch):
    # After SIGKILL, the supervisor has to insist.
    stubborn = "trap '' TERM; " * (number == signal.SIGKILL)
    script = f"{stubborn}exec >pids; {RUNAWAY}; echo $$; exec sleep 600"
    command = [COMMAND, "process", "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as owner:
        file = scratch / "pids"
        until(lambda: file.exists() and len(file.read_text().split()) == 2)
        os.killpg(owner.pid, number)
    assert owner.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[number]
    until(lambda: all(map(is_gone, file.read_text().split())))


def test_a_killed_supervisor_is_reported():
    spawned = call("process.spawn", argv=["sleep", "600"])
    psutil.Process(spawned["pid"]).parent().kill()
    assert call("process.wait", process=spawned["handle"])["status"] == "lost"
    until(lambda: is_gone(spawned["pid"]))


def test_ps_finds_the_family_where_there_is_no_proc():
    if not shutil.which("ps", path=os.defpath):
        pytest.skip("needs ps")
    pid = call("process.spawn", argv=["sleep", "600"])["pid"]
    found = {each.pid: each for each in family.members(-1, family.from_ps)}
    assert (found[pid].group, found[pid].parent in found) == (pid, True)


def test_a_flood_keeps_its_head_and_tail(monkeypatch):
    monkeypatch.setattr(process, "OUTPUT_CAP", 200_000)
    flood = "import sys; print('first', 'x' * 5_000_000, 'last'); sys.stderr.write('y' * 99_999)"
    result = call("process.run", argv=python(flood))
    out, err = result["stdout"], result["stderr"]
    assert (out["preview"][:5], out["preview"][-5:], out["truncated"]) == ("first", "last\n", True)
    assert (out["dropped_bytes"], err["dropped_bytes"]) == (5_000_012 - 200_000, 0)
    assert out["bytes"] < 200_100
    assert 65_000 < len(out["preview"]) + len(err["preview"]) <= 65_536


@on_linux
def test_a_full_disk_loses_output_and_says_so(monkeypatch):
    start = process.Process._start_supervisor

    def on_a_full_disk(self, orders):
        orders["outputs"][0] = "/dev/full"
        return start(self, orders)

    monkeypatch.setattr(process.Process, "_start_supervisor", on_a_full_disk)
    result = call("process.run", argv=["echo", "hi"])
    assert ("No space left" in result["reason"], result["exit_code"]) == (True, 0)


def test_a_preview_is_never_cut_inside_a_secret():
    redaction.remember(secret := "Q" * 20 + "Z" * 20)
    result = call("process.run", argv=python(f"print(({secret!r} + '.') * 5000)"))
    assert result["stdout"]["truncated"]
    assert not {"Q", "Z"} & {*redaction.mask(said(result))}


SPIN = "while True: pass"
FORKS = "import os, time\nfor _ in range(3): os.fork()\n{}\ntime.sleep(600)"
FILL = "for n in range(9): open(str(n), 'w').write('x' * 500_000)\nimport time; time.sleep(600)"


@pytest.mark.parametrize(
    ("limit", "code", "words"),
    [
        pytest.param({"cpu_seconds": 1}, SPIN, "CPU time", marks=pytest.mark.slow),
        ({"processes": 4}, FORKS.format(""), "4 processes"),
        ({"memory_mb": 100}, FORKS.format("held = b'x' * 30_000_000"), "100 MB of memory"),
        ({"disk_mb": 2}, FILL, "scratch folder"),
    ],
)
def test_limits_hold_for_the_whole_family(limit, code, words):
    result = call("process.run", code=code, **limit)
    assert (result["status"], words in result["reason"]) == ("over_limit", True)


@on_linux
def test_without_bubblewrap_code_is_still_limited_and_the_user_is_told(carl, no_bubblewrap):
    code = """if 1:
        import os, resource
        assert os.getcwd() == os.environ["HOME"] == os.environ["TMPDIR"]
        print([resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] >> 20
               for name in ("CORE", "DATA", "FSIZE")], flush=True)
        bytearray(5 << 30)
    """
    ran = carl("process", "run", "--code", code, "--json")
    assert said(ran.json) == "[0, 4096, 1024]\n"
    assert "MemoryError" in ran.json["stderr"]["preview"]
    assert (ran.json["sandboxed"], ran.warning_codes) == (False, ["carl.process.not_isolated"])
    assert ran.json["not_isolated"] == ["network", "files", "state", "processes"]
    assert "bubblewrap is not installed. It can reach the network" in ran.err


def test_a_bubblewrap_that_fails_counts_as_none_and_the_projects_is_never_tried(
    agent, no_bubblewrap, scratch, monkeypatch
):
    for folder, script in [(no_bubblewrap, "echo no namespaces >&2; exit 1"), (scratch, ": >ran")]:
        (folder / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (folder / "bwrap").chmod(0o700)
    monkeypatch.setenv("PATH", f"{scratch}:.:{no_bubblewrap}")
    error = failure(agent(minutes=9).call, "process.run", code="print(1)")
    assert (error.code, "outside a sandbox" in error.message) == ("carl.approval.required", True)
    assert "no namespaces" in sandbox.find([scratch]).problem
    assert not (scratch / "ran").exists()


def test_files_go_in_and_come_back_but_never_through_a_link(scratch, tmp_path):
    (scratch / "suite").mkdir()
    for name in ("a.txt", "b.txt", ".env"):
        (scratch / "suite" / name).write_text(name)
    (tmp_path / "private").write_text("private")
    script = f"""#!/bin/sh
        mkdir out locked; ls -A suite > out/seen; cat suite/* >> out/seen; echo x > suite/a.txt
        ln -s {tmp_path}/private out/link; ln -s {tmp_path} out/folder; mkfifo out/pipe
        touch locked/in; chmod 0 locked"""
    texts = [f"go={script}", "suite/b.txt=new"]
    result = call("process.run", argv=["./go"], texts=texts, files=["suite"], keep=["out", "*.csv"])
    assert list(result["files"]) == ["out/seen"]
    seen = call("handle.head", handle=result["files"]["out/seen"])["content"]
    assert seen == "a.txt\nb.txt\na.txtnew"
    assert "*.csv" in result["warnings"][-1]["message"]
    assert (scratch / "suite" / "a.txt").read_text() == "a.txt"


PRIVATE = {
    "ANTHROPIC_API_KEY": "an-api-key-of-some-length",
    "HF_TOKEN": "short",
    "CARL_WALLET_PASSPHRASE": "p",
    "PGPASSWORD": "p",
    "AWS_ACCESS_KEY_ID": "id",
    "SSH_AUTH_SOCK": "/somewhere",
    "DBUS_SESSION_BUS_ADDRESS": "unix:path=/somewhere",
    "OTEL_EXPORTER_OTLP_HEADERS": "team=abc",
    "https_proxy": "http://name:word@127.0.0.1:1",
    "INNOCENT": "holds an-api-key-of-some-length too",
    "LC_PAPER": "hf_" + "a" * 34,
}


def test_a_child_gets_no_secrets_and_an_agents_gets_only_known_variables(agent, monkeypatch):
    plain = {"MY_SETTING": "1", "TOKENIZERS_PARALLELISM": "false"}
    for name, value in (PRIVATE | plain).items():
        monkeypatch.setenv(name, value)

    def names(caller):
        result = caller("process.run", argv=["env"], env=["GIVEN=1"])
        return {line.partition("=")[0] for line in said(result).splitlines()}

    assert names(call) & {*PRIVATE, *plain, "GIVEN", "CARL_IDENTITY"} == {*plain, "GIVEN"}
    theirs = names(agent(approve=True).call)
    assert theirs & {*PRIVATE, *plain, "GIVEN", "CARL_IDENTITY"} == {"GIVEN", "CARL_IDENTITY"}
    assert not {*PRIVATE} & {*children.environment()}


def test_a_secret_is_given_by_name_and_stays_out_of_the_output(agent, tmp_path):
    call("secret.set", name="db", value="correct-horse")
    script = "printf %.7s $KEY; sleep 0.05; echo ${KEY#correct} ${#KEY}"
    arguments = {"argv": ["sh", "-c", script], "secrets": ["KEY=db"]}
    assert "use a secret" in failure(agent(minutes=9).call, "process.run", **arguments).message
    assert said(call("process.run", **arguments)) == "[secret] 13\n"
    files = filter(Path.is_file, (tmp_path / "state").rglob("*"))
    assert not any(b"correct-horse" in file.read_bytes() for file in files)


def test_only_its_owner_and_the_person_touch_a_process(agent):
    owner, other = agent("owner", approve=True), agent("other")
    handle = owner.call("process.spawn", argv=["sleep", "600"])["handle"]
    for name in ("process.poll", "process.wait", "process.stop"):
        assert failure(other.call, name, process=handle).code == "carl.handle.not_yours"
    assert other.call("process.list") == []
    assert call("process.poll", process=handle)["status"] == "running"
    call("identity.revoke", identity=call("process.list")[-1]["owner"])
    assert call("process.wait", process=handle)["status"] == "stopped"


def test_asking_a_run_to_stop_ends_the_process():
    with pytest.raises(CarlError) as raised:
        gate.run("process.run", {"argv": ["sleep", "600"]}, Context(stop_requested=True))
    assert raised.value.code == "carl.interrupted"
    assert is_gone(call("process.list")[-1]["pid"])


@on_linux
def test_running_carl_from_an_agents_process_gains_nothing(agent, scratch, tmp_path):
    ask = f"env -u CARL_IDENTITY {COMMAND} consent set telemetry on --json"
    # The middle process is gone before `carl` starts, so its parent is the supervisor.
    orphan = f"sleep 0.1; {ask} > orphan; touch done"
    script = f"""
        (env -i PATH="$PATH" CARL_HOME="$CARL_HOME" setsid sh -c '{orphan}' &)
        CARL_HOME={tmp_path}/other {ask} > moved
        until [ -e done ]; do sleep 0.02; done
    """
    agent(approve=True).call("process.run", argv=["sh", "-c", script], sandbox=False)
    assert "carl.gate.capability" in (scratch / "orphan").read_text()
    assert "carl.identity." in (scratch / "moved").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_recording_the_commit_runs_none_of_the_repositorys_commands(scratch):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], check=True)

    (scratch / "a.txt").write_text("one")
    (scratch / ".gitattributes").write_text("*.txt filter=own")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "start")
    git("config", "core.fsmonitor", "touch monitor;:")
    git("config", "filter.own.clean", "touch filter; cat")
    git("config", "filter.own.required", "true")
    os.utime("a.txt", (0, 0))
    assert provenance._git(scratch)["dirty"] is False
    (scratch / "a.txt").write_text("two")
    assert provenance._git(scratch)["dirty"] is True
    marks = [scratch / "monitor", scratch / "filter"]
    assert not any(map(Path.exists, marks))
    git("status", "--short")
    assert all(map(Path.exists, marks))
