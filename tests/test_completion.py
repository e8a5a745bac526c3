"""Shell completion: what the command offers, installing it, and Tab in the real shells."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from carl.cli.completing import table
from tests.conftest import COMMAND
from tests.test_cli import make_run

ROOT = Path(__file__).parent.parent


@pytest.fixture
def offers(carl):
    def offered(typed):
        done = carl("--complete", typed)
        assert (done.code, done.err) == (0, "")
        return [line.partition("\t")[0] for line in done.out.splitlines()]

    return offered


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "my home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    monkeypatch.setenv("CARL_HOME", str(tmp_path / "my home" / "state"))
    for name in ("ZDOTDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "my home"


def test_the_table_is_what_the_operations_declare():
    fresh = runpy.run_path(str(ROOT / "scripts" / "completion_table.py"))["table"]()
    assert table.FILE.read_text() == fresh, "Run scripts/completion_table.py."


def test_what_is_offered(offers):
    expected = {
        "carl tra": "train trace",
        "carl --json research sw": "sweep",
        "carl research sweep ex": "execute",
        "carl process ": "run",
        "carl help eval co": "compare",
        "carl --v": "--version",
        "carl train --d": "--data --dry-run --detach --device --debug",
        "carl train --dry-run --method ": "sft dpo kto orpo grpo cascade",
        "carl train --method=g": "grpo",
        "carl train --strategy ": "ddp fsdp",
        "carl train --set training.learn": "training.learning_rate=",
        "carl train --set data.train=": ":paths",
        "carl train --data 'my ro": ":paths",
        "carl train --data my\\": ":paths",
        "carl train --processes ": "",
        "carl train --nonsense=": "",
        "carl consent set updates ": "on off",
        "carl infer --max-new-tokens 9 ": ":paths last",
        "carl infer last ": "",
        "carl process run -- python -": ":paths",
        "carl completion ": "bash zsh fish",
        "carl run nonsense ": "",
        'carl "train it, don\'t ask" --prov': "--provider",
        'carl "train it on ': "",
        "carl look at ro": ":paths",
        "carl -p why --att": "--attach",
        "carl -c --provider ol": "ollama",
    }
    assert {typed: " ".join(offers(typed)) for typed in expected} == expected
    assert offers("carl ")[:5] == ["demo", "train", "infer", "eval", "export"]


def test_runs_are_offered_where_one_is_wanted(carl, offers, scratch, agent, monkeypatch):
    (scratch / ".carl").mkdir()
    old, new, odd, damaged = (make_run(scratch, "two\nlines\x1b[2J") for _ in range(4))
    odd.path.rename(odd.path.with_name("$(touch x)"))
    (damaged.path / "run.json").write_text("{")
    for typed in ("run show ", "train --resume ", "train --resume=", "push "):
        assert offers(f"carl {typed}") == ["last", new.id, old.id]
    assert offers(f"carl run diff last {old.id[:8]}") == [":paths", old.id]
    assert "\x1b" not in carl("--complete", "carl run show ").out
    monkeypatch.setenv("CARL_IDENTITY", agent().token)
    assert offers("carl run show ") == ["last"]


def test_a_tab_imports_nothing_heavy_and_writes_nothing(scratch, tmp_path):
    (scratch / ".carl").mkdir()
    run = make_run(scratch)
    shutil.rmtree(tmp_path / "state")
    before = sorted(tmp_path.rglob("*"))
    words = [sys.executable, "-X", "importtime", "-m", "carl", "--complete", "carl train --resume "]
    done = subprocess.run(words, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert run.id in done.stdout and sorted(tmp_path.rglob("*")) == before
    assert not imported & {"torch", "pydantic", "typer", "rich", "carl.runtime.gate"}


def test_installing_twice_adds_one_line_and_keeps_the_rest(carl, home, monkeypatch):
    (home / "dotfile").write_bytes(b"alias caf\xe9=ls")
    (home / ".zshrc").symlink_to("dotfile")
    monkeypatch.setenv("SHELL", "/bin/zsh")
    carl("completion", "--install")
    installed = carl("completion", "--install", "--json").json
    mine, added = (home / "dotfile").read_bytes().splitlines()
    assert (mine, (home / ".zshrc").is_symlink()) == (b"alias caf\xe9=ls", True)
    assert installed["file"].encode() in added
    assert Path(installed["file"]).read_text() == carl("completion").out


def test_an_unknown_shell_and_an_agent_are_refused(carl, home, agent, monkeypatch):
    assert "bash, zsh or fish" in carl("completion", "tcsh", "--json").error["hint"]
    monkeypatch.setenv("CARL_IDENTITY", agent().token)
    assert carl("completion", "bash", "--install").code == 3
    assert not (home / ".bashrc").exists()


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_tab_in_a_real_shell(carl, home, scratch, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (scratch / ".carl").mkdir()
    (scratch / "my rows.csv").touch()
    run = make_run(scratch)
    assert carl("completion", shell, "--install").code == 0
    # Completes as the real command does, and shows the words that Enter would give it.
    (home / "carl").write_text(
        f'#!/bin/sh\n[ "$1" = --complete ] && exec {COMMAND} "$@"\nIFS="|"; echo "got <$*>"\n'
    )
    (home / "carl").chmod(0o755)
    expected = {
        "research sw\tex\t": "research|sweep|execute",
        "train --meth\tg\t": "train|--method|grpo",
        "train --method=g\t": "train|--method=grpo",
        "train --data my\t": "train|--data|my rows.csv",
        "train --data=my\t": "train|--data=my rows.csv",
        "train --set preprocessing.sys\tx": "train|--set|preprocessing.system_prompt=x",
        "train --set data.train=my\t": "train|--set|data.train=my rows.csv",
        f"run diff la\t{run.id[:4]}\t": f"run|diff|last|{run.id}",
        "run show my\t": "run|show|my",
        '"what is this" --prov\t': "what is this|--provider",
    }
    env = os.environ | {"PATH": f"{home}{os.pathsep}{os.environ['PATH']}", "TERM": "xterm"}
    got = {}
    with pexpect.spawn(shell, ["-i"], env=env, encoding="utf-8", timeout=60) as child:
        child.sendline("carl ready")
        child.expect("got <ready>")
        for typed in expected:
            # Until the shell's editor has the terminal again, a tab is only a character.
            child.waitnoecho()
            child.send(f"carl {typed}\r")
            child.expect("got <(.*?)>")
            got[typed] = child.match[1]
    assert got == expected
