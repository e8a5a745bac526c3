"""Journeys with no chat model."""

import re
import signal
from pathlib import Path

import pytest

from carl.runtime import gate
from tests.journeys.terminal import CTRL_C, DOWN, IDLE, UP
from tests.test_cli import make_run


def test_the_first_run_asks_once(start, scratch):
    carl = start()
    carl.see("Set it up now?")
    carl.enter("y")
    carl.see("Who should answer in chat?", "ollama")
    carl.enter(DOWN * 3)
    answers = {
        "Model (empty": "llama3",
        "Address (empty": "",
        "Install any extras?": "",
        "What may leave this machine?": "",
        "Make a sample project": "n",
        "Check the installation": "n",
        "Trust this folder?": "y",
    }
    while answers:
        carl.until(lambda: any(map(carl.count, answers)), answers)
        carl.enter(answers.pop(next(filter(carl.count, answers))))
        # It is asked only if an extra is missing.
        if "What may leave this machine?" not in answers:
            answers.pop("Install any extras?", None)
    carl.see_idle("[e]xplore  [t]rain  e[v]aluate  [s]ticky", "llama3 · $0.00")
    carl.leave()
    assert gate.call("status")["trust"] == "trusted"
    again = start()
    again.leave()
    assert "?" not in again.text


def test_with_no_key_commands_work_and_prose_is_kept(start, settled):
    carl = start()
    carl.see("no model")
    carl.enter("train on my tickets")
    carl.see_idle("> train on my tickets", "/init", "--provider local")
    carl.press(UP)
    carl.see("> train on my tickets", times=2)
    carl.press(CTRL_C)
    carl.enter("/tmp/nothing is a path")
    carl.see("There is no chat model yet", times=2)
    for line in ("/trian", "/run list --json", "/data check --help", "/data check no.csv", "/help"):
        carl.enter(line)
    carl.see("Did you mean /train?", "[]", "Usage: /data check", "carl.data.unreadable", "/compact")
    carl.enter("/flow /queue add first /data check no.csv /queue add second")
    carl.see_idle("1 ok, 1 failed, 1 skipped")
    carl.enter("e")
    carl.see_idle("No runs here yet", "Next: /data check FILE")
    carl.enter("/commit don't guess")
    carl.enter("/data check tickets.csv")
    carl.see_idle("260 read")
    assert "don't guess" in (settled / "CLAUDE.md").read_text()
    carl.enter("/exit")
    assert carl.ended() == 0


def test_completion_history_and_several_lines(start, settled):
    run = make_run(settled, "older")
    (settled / "my data.csv").write_text("prompt,answer\na,b\n")
    carl = start()
    carl.see(IDLE)
    carl.press("/dat\tch\tmy\t--js\t")
    carl.see(r"> /data check my\ data.csv --json")
    carl.enter("")
    carl.enter("/run show \t")
    carl.see_idle('"kept": 1', f"{run.id} (older)")
    carl.enter("/sticky one\\\rtwo\x1b\rthree \x1b[200~four\r\nfive\x1b[201~")
    carl.see("queue 1")
    assert gate.call("queue.list")[0]["content"] == "one\ntwo\nthree four\nfive"
    carl.leave()
    carl = start()
    carl.see(IDLE)
    carl.press(UP)
    carl.see("> /sticky one two three four five")


def test_the_shell_has_the_terminal_and_its_own_ctrl_c(start, settled):
    carl = start()
    carl.enter("!printf 'name%s' '?'; read name; echo hello-$name; exit 4")
    carl.see("name?")
    carl.enter("you")
    carl.see_idle("hello-you", "Exit status 4.")
    carl.enter("!echo wait$((1+1)); exec cat")
    carl.see("wait2")
    carl.press(CTRL_C)
    carl.see_idle("Exit status 130.")
    carl.press(CTRL_C)
    carl.see("Ctrl-D or /exit leaves.")
    carl.enter("!cd ..")
    carl.see("`cd` alone changes nothing")
    carl.leave()


@pytest.mark.slow
def test_a_run_outlives_the_terminal(start, settled, tiny_model):
    carl = start()
    carl.enter(f"/train --model {tiny_model()} --data tickets.csv --set training.steps=100000")
    carl.see("SFT: 100000 steps")
    carl.see("Waiting for run")
    carl.child.kill(signal.SIGHUP)
    assert carl.ended() == 128 + signal.SIGHUP
    assert gate.call("run.show", run="last")["status"] == "running"


@pytest.mark.slow
def test_stopping_a_watched_run_shows_its_end_once(start, settled, tiny_model):
    carl = start()
    carl.enter(f"/train --model {tiny_model()} --data tickets.csv --set training.steps=100000")
    carl.see("/100000,")
    carl.enter("/run stop")
    carl.enter("/queue list --json")
    carl.see_idle("interrupted at step", "[]")
    carl.leave()
    assert (carl.count("interrupted at step"), carl.count("goes on.")) == (1, 0)


def test_an_agent_gets_no_repl(start, settled, agent):
    carl = start(CARL_IDENTITY=agent().token)
    assert carl.ended() == 3
    carl.see("The REPL is the person's")


def test_the_prompt_is_drawn_before_anything_slow_is_imported(start, settled):
    carl = start(PYTHONPROFILEIMPORTTIME="1", columns=200)
    carl.until(lambda: b"/help" in carl.raw)
    imported = set(re.findall(r"\| +(\w+)", carl.raw.partition(b"/help")[0].decode()))
    assert "prompt_toolkit" in imported
    slow = {"rich", "typer", "questionary", "pydantic", "anthropic", "openai", "keyring", "torch"}
    assert not imported & slow
    carl.until(lambda: b"carl.cli.binding" in carl.raw, "the imports that need no typing")


def test_the_matrix_lists_every_journey():
    here = Path(__file__).parent
    listed = re.findall(r"^\| `(test_\w+)`", (here / "JOURNEYS.md").read_text(), re.M)
    source = "".join(file.read_text() for file in here.glob("test_*.py"))
    assert sorted(listed) == sorted(
        re.findall(r"^def (test_\w+)\((?:start|settled)\b", source, re.M)
    )
    assert len(listed) >= 12
