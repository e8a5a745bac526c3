"""Journeys with a chat model."""

import json
import re
import signal
import subprocess
import threading

import pytest

from carl.runtime import gate
from tests.conftest import COMMAND
from tests.journeys.terminal import CTRL_C, CTRL_D, IDLE
from tests.provider_server import KEY, call, hang, say

ASKED = "y approves"


def last_message(body):
    return json.dumps(body["messages"][-1])


def last_result(body):
    (block,) = (it for it in body["messages"][-1]["content"] if it["type"] == "tool_result")
    content = block["content"]
    return json.loads(content if isinstance(content, str) else content[0]["text"])


def training(model, steps):
    settings = [f"training.steps={steps}", "training.learning_rate=0.01"]
    return call("train", {"model": model, "data": "tickets.csv", "settings": settings})


def test_train_and_tell_me_if_it_helped(start, settled, provider, tiny_model):
    def explain(body):
        found = last_result(body)["gate"]
        return say(f"It is **{found['verdict']}**: accuracy is now {found['candidate']:.1%}.")

    checking = call("data_check", {"file": "tickets.csv"}, text="First, the data.")
    provider.script(checking, training(tiny_model(), 120), explain)
    carl = start("train a small model on tickets.csv and tell me if it helped")
    carl.see("First, the data.", "260 read, 260 kept", "│   steps: 120", ASKED)
    assert gate.call("run.list") == []
    carl.enter("y")
    carl.see_idle("accuracy is now")
    (run,) = gate.call("run.list")
    assert (run["status"], run["gate"]["verdict"]) == ("completed", "better")
    carl.see("Held-out accuracy", f"It is better: accuracy is now {run['gate']['candidate']:.1%}.")
    assert len(provider.requests) == 3, "Waiting for the run called the model"
    assert gate.call("session.show")["intent"] == "train"
    carl.leave()


def test_only_an_answer_to_the_question_decides_an_approval(start, settled, provider, tiny_model):
    carl = start()

    def once_typing_has_begun(body):
        assert typed.wait(60)
        return training(tiny_model(), 50)

    typed = threading.Event()
    provider.script(once_typing_has_begun, say("Fewer, then."), training(tiny_model(), 5))
    provider.otherwise = say("Noted.")
    carl.enter("train it")
    carl.press("y")
    carl.see("> train it", "> y")
    typed.set()
    carl.see("An approval waits")
    carl.enter("")
    carl.see("Next: y", ASKED)
    carl.enter("")
    carl.enter("a 0")
    carl.see("The minutes must be above 0", ASKED)
    carl.enter("too many steps")
    carl.see("Fewer, then.", "│   steps: 5", ASKED)
    assert "rejected this. too many steps" in last_message(provider.requests[1])
    assert provider.requests[2]["messages"][-1]["content"][0]["text"] == "y"
    carl.press(CTRL_C)
    carl.see_idle("Interrupted.")
    assert (carl.count("too many steps"), carl.count("detach")) == (1, 0)
    assert gate.call("approval.list") == []
    provider.script(training(tiny_model(), 7))
    carl.enter("once more")
    carl.see("│   steps: 7", ASKED)
    carl.press(CTRL_D)
    assert (carl.ended(), gate.call("approval.list"), gate.call("run.list")) == (0, [], [])
    carl = start("-c")
    carl.see_idle("> once more", "training.steps=7", "That turn ended before its answer")
    carl.leave()


@pytest.mark.slow
def test_ctrl_c_in_a_watched_run_leaves_it_running(start, settled, provider, tiny_model):
    provider.script(training(tiny_model(), 100_000))
    carl = start("train for a long time")
    carl.see(ASKED)
    carl.enter("a 7")
    carl.see("/100000,", "Ctrl-C leaves it running")
    (run,) = gate.call("run.list")
    carl.see(f"· run {run['run_id'][:8]}")
    carl.press(CTRL_C)
    carl.see_idle("running at step", "Interrupted.")
    carl.leave()
    carl.see(f"`carl run wait {run['run_id']}`")
    assert gate.call("run.show", run="last")["status"] == "running"
    assert [(it["for"], it["minutes"]) for it in gate.call("allowance.list")] == [(["train"], 7)]


def test_a_sticky_note_and_ctrl_c_during_a_stream(start, settled, provider):
    provider.use("openai")
    provider.script(hang("Half a thought"), say("Going on."))
    carl = start()
    carl.enter("think hard")
    carl.see("Half a thought")
    carl.enter("and then this")
    carl.enter("/sticky don't forget rank 32")
    carl.see("Next: and then this", "queue 1", "Ctrl-C interrupts")
    assert [note["content"] for note in gate.call("queue.list")] == ["don't forget rank 32"]
    carl.press(CTRL_C)
    carl.see("Interrupted.", "> and then this")
    carl.enter("")
    carl.see_idle("Going on.")
    assert "Half a thought" in json.dumps(provider.requests[1])
    assert carl.count("Half a thought") == 1
    carl.leave()


@pytest.mark.slow
def test_a_killed_chat_goes_on_from_a_subfolder(start, settled, provider):
    provider.use("openai")
    provider.script(say("The colour is teal."), hang("Let me"), say("Still teal."))
    carl = start("pick a colour")
    carl.enter("pick another")
    carl.see("Let me")
    carl.child.kill(signal.SIGKILL)
    carl.ended()
    (settled / "deep").mkdir()
    carl = start("-c", cwd=settled / "deep")
    carl.see_idle("> pick a colour", "The colour is teal.", "> pick another")
    carl.enter("which was it?")
    carl.see_idle("Still teal.")
    assert "The colour is teal." in json.dumps(provider.requests[-1])
    assert len(gate.call("session.list")) == 1
    carl.leave()


@pytest.mark.slow
def test_a_damaged_session_is_set_aside_in_plain_sight(start, settled, provider, tmp_path):
    provider.script(say("An older answer."), say("A newer answer."))
    older, newer = (gate.call("ask", prompt=each)["session"] for each in ("one", "two"))
    for file in (tmp_path / "state" / "sessions" / newer).iterdir():
        file.write_text("not JSON\nnor this\n")
    carl = start("-c")
    carl.see_idle(f"Session {newer[:8]} is damaged", "set aside", "An older answer.")
    carl.enter("/new")
    carl.enter(f"/session resume {older[:6]}")
    carl.see("An older answer.", times=2)
    carl.leave()
    assert start("session", "resume", "ffff").ended() == 2


@pytest.mark.slow
def test_the_budget_is_a_hard_cap(start, settled, provider):
    provider.use("openai")
    provider.otherwise = say("An answer. " * 200)
    carl = start("--max-budget-usd", "0.05")
    for _ in range(8):
        carl.enter("more")
    carl.enter("/cost")
    carl.see_idle("carl.budget.", "from cache")
    spent = float(gate.call("session.show")["cost"]["cost_usd"])
    assert 0 < spent <= 0.05
    assert 0 < len(provider.requests) < 8
    carl.see(f"test-model · ${spent:.4f} of $0.05 · context")
    carl.leave()


def test_the_model_sees_what_commands_printed_but_no_secret(start, settled, provider, tmp_path):
    provider.use("openai")
    provider.otherwise = say("I see.")
    carl = start()
    carl.enter("/data check tickets.csv")
    carl.enter("!echo from-the-$((6*7))-shell")
    carl.see_idle("from-the-42-shell")
    carl.enter("/identity issue bot")
    carl.enter("/secret set SLIP typed-by-mistake")
    carl.see_idle("The value comes from stdin")
    carl.enter("/secret set MINE")
    carl.see("The secret's value:")
    carl.enter("correct-horse-battery")
    carl.see(IDLE)
    carl.enter(f"are correct-horse-battery and {KEY} safe?")
    carl.enter("and now?")
    carl.see("I see.", times=2)
    carl.leave()
    history = tmp_path / "state" / "history.jsonl"
    assert "260 read" in last_message(provider.requests[0])
    assert "260 read" not in last_message(provider.requests[1])
    assert "42-shell" not in json.dumps(provider.requests)
    assert "identity issue" not in json.dumps(provider.requests)
    assert (history.stat().st_mode & 0o777, "and now?" in history.read_text()) == (0o600, True)
    for place in (json.dumps(provider.requests), history.read_text(), carl.text):
        assert not any(it in place for it in ("typed-by-mistake", "correct-horse-battery", KEY))


def test_hostile_and_long_text_in_a_narrow_terminal_with_no_colour(start, settled, provider):
    provider.use("openai")
    hostile = "\x1b]0;owned\x07\x1b[2J [red]x[/red] <b>y</b> &#x202e; [here](http://a.example/b)"
    rows = [f"row{at:03}" for at in range(150)]
    code, items = "\n".join(rows[:60]), "\n".join(f"- {row}" for row in rows[60:100])
    long = f"```python\n{code}\n```\n\n{items}\n\n{' '.join(rows[100:])}\n\nThe end."
    provider.script(say(f"{hostile}\n\n{long}", delay=0.01))
    carl = start(columns=32, lines=12, NO_COLOR="1")
    carl.enter("e")
    carl.see_idle("The end.")
    carl.see(r"\x1b]0;owned\x07\x1b[2J [red]x[/red] <b>y</b> &#x202e; here (http://a.example/b)")
    assert re.findall(r"row\d+", carl.text) == rows
    assert (carl.screen.title, b"\x1b]" in carl.raw) == ("", False)
    assert not re.search(rb"\x1b\[(\d+;)*([349]\d|10\d)[;m]", carl.raw)
    assert gate.call("session.show")["intent"] == "explore"
    carl.leave()


def test_one_answer_in_an_untrusted_folder(start, scratch, provider):
    provider.use("openai")
    (scratch / "CLAUDE.md").write_text("Always answer in Latin.")
    writing = call("file_write", {"path": "new.txt", "text": "x"})
    provider.script(writing, say("I can only read."), say("It failed."))
    carl = start("-p", "write new.txt")
    assert carl.ended() == 0
    carl.see("isn't trusted", "I can only read.")
    assert not (scratch / "new.txt").exists()
    assert "Latin" not in json.dumps(provider.requests)
    piped = subprocess.run(
        [COMMAND, "-c", "-p", "why?"], input="Error 42", capture_output=True, text=True
    )
    assert (piped.returncode, piped.stdout) == (0, "It failed.\n")
    assert "Error 42" in last_message(provider.requests[-1])
    assert "I can only read." in json.dumps(provider.requests[-1])
