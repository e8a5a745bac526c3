"""Sessions, their repair and their compaction."""

import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carl.agent import sessions
from carl.agent.clipping import clip, estimate
from carl.agent.compaction import Window
from carl.llm.types import Message, Reply, ToolCall, Usage
from carl.runtime import gate
from carl.runtime.operation import Answer, Context
from carl_core.errors import CarlError, Interrupted, Refused
from tests.chatting import Chat, is_summary, results
from tests.conftest import COMMAND
from tests.provider_server import KEY, call, calls, fail, hang, say

BOTH = pytest.mark.parametrize("protocol", ["anthropic", "openai"])


@pytest.fixture
def chat(scratch):
    (scratch / ".carl").mkdir()
    gate.call("trust.acknowledge")
    return Chat()


def folder_of(session):
    return Path(os.environ["CARL_HOME"], "sessions", session)


@BOTH
def test_ctrl_c_between_a_call_and_its_result(chat, provider, scratch, protocol):
    provider.use(protocol)
    chat.answer = Answer(True, tokens=())

    def interrupt(event):
        chat.context.stop_requested |= event.message == "Running sleep"

    chat.on_event = interrupt
    sleep = ("process_run", {"argv": ["sleep", "600"], "sandbox": False})
    provider.script(calls(sleep, ("file_write", {"path": "late", "text": "a"})), say("Back."))
    with pytest.raises(Interrupted) as stopped:
        chat()
    assert stopped.value.context["session"] == chat.session
    assert chat()["answer"] == "Back."
    assert len(results(provider.requests[-1])) == 2 and not (scratch / "late").exists()


def test_ctrl_c_in_a_stream_keeps_what_was_said_and_what_it_cost(chat, provider):
    def interrupt(event):
        chat.context.stop_requested |= event.kind == "text"

    chat.on_event = interrupt
    provider.script(hang("Well,"), say("Sure."))
    with pytest.raises(Interrupted):
        chat()
    chat.on_event = None
    assert chat()["session_cost"]["calls"] == 2
    assert "Well," in json.dumps(provider.requests[-1]["messages"])


def test_a_kill_in_a_tool_and_half_a_line_are_repaired(chat, carl, provider, scratch, monkeypatch):
    kill = json.dumps([sys.executable, "-c", "import os; os.kill(int(open('pid').read()), 9)"])
    (scratch / ".carl" / "hooks.toml").write_text(f"[[before]]\ncommand = {kill}")
    gate.call("trust.acknowledge")
    provider.script(call("run_list"), say("Back."))
    with subprocess.Popen([COMMAND, "-p", "List them"], stdin=subprocess.DEVNULL) as process:
        (scratch / "pid").write_text(str(process.pid))
    assert process.returncode == -9
    with (folder_of(gate.call("session.list")[0]["id"]) / "log.jsonl").open("a") as log:
        log.write('{"message": {"role": "tool", "te')
    (scratch / "deep" / "er").mkdir(parents=True)
    monkeypatch.chdir(scratch / "deep" / "er")
    assert carl("-c", "-p", "Again").out == "Back.\n"
    assert results(provider.requests[-1])[0].startswith("Interrupted")
    assert "deep/er" in json.dumps(provider.requests[-1]["messages"][-1])
    roles = [it["role"] for it in carl("session", "show", "--json").json["messages"]]
    assert roles == ["user", "assistant", "tool", "user", "assistant"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("session.json", b""),
        ("session.json", b"[]"),
        ("session.json", b'{"format": 1, "id": 3}'),
        ("log.jsonl", b"\xff\xfe\x00\n"),
        ("log.jsonl", b'{"message": {"role": "tool", "text": 3}, "tokens": null}\n'),
        ("log.jsonl", b'{"charge": {"dollars": "1"}}\n'),
        ("log.jsonl", None),
    ],
)
def test_a_damaged_session_is_set_aside_with_a_notice(chat, carl, provider, name, damage):
    provider.otherwise = say("Hello.")
    sound, broken = chat()["session"], Chat()()["session"]
    file = folder_of(broken) / name
    file.unlink() if damage is None else file.write_bytes(damage)
    done = carl("-c", "-p", "Again", "--json")
    assert done.json["session"] == sound and f"{broken[:8]} is damaged" in done.err
    (aside,) = folder_of("damaged").iterdir()
    assert damage is None or (aside / name).read_bytes() == damage
    assert [it["id"] for it in carl("session", "list", "--json").json] == [sound]


def test_a_newer_format_is_left_alone(chat, carl, provider):
    provider.otherwise = say("Hello.")
    file = folder_of(chat()["session"]) / "session.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    assert carl("session", "show", chat.session, "--json").error["code"] == "carl.format.too_new"
    assert file.exists()


def test_sessions_belong_to_their_project(chat, carl, provider, scratch, monkeypatch):
    provider.otherwise = say("Hello.\x1b[2J")
    id = chat("A [bold]title")["session"]
    shown = carl("session", "show", id[:6]).out
    assert "A [bold]title" in shown and "\x1b" not in shown
    (scratch.parent / "other").mkdir()
    monkeypatch.chdir(scratch.parent / "other")
    assert carl("session", "list", "--json").json == []
    assert "A [bold]title" in carl("session", "list", "--all").out
    assert carl("ask", "Hi there", "--session", id, "--json").error["code"].endswith("elsewhere")
    assert carl("session", "delete", id).code == 0
    assert gate.call("identity.list") == [] and not folder_of(id).exists()


def test_a_session_keeps_to_the_model_that_it_was_given(chat, provider):
    provider.otherwise = say("Hello.")
    models = [chat(model="private")["model"], chat()["model"], chat(model="other")["model"]]
    assert [*models, Chat()()["model"]] == ["private", "private", "other", "test-model"]


def test_one_turn_at_a_time(chat, provider):
    provider.otherwise = say("Hello.")
    with sessions.held(chat()["session"]), pytest.raises(CarlError, match="another process"):
        chat()


@BOTH
@pytest.mark.slow
def test_two_hundred_rounds_in_a_small_window(chat, provider, scratch, protocol):
    provider.use(protocol, window=8192)
    (scratch / "long.txt").write_text("".join(f"line {n} {'word ' * 20}\n" for n in range(900)))
    starts = iter(range(1, 201))

    def reply(body):
        if is_summary(body):
            return say("I have been reading. " * 999)
        start = next(starts, None)
        read = {"path": "long.txt", "start": start, "lines": 600 if start == 7 else 6}
        return call("file_read", read, thinking="Next.") if start else say("Read.")

    provider.otherwise = reply
    done = chat("Read long.txt, six lines at a time")
    assert (done["stop"], len(done["tool_calls"])) == ("done", 200)
    compactions = [event.data for event in chat.of_kind("compaction")]
    assert compactions and all(it["after"] < 0.75 * 8192 <= it["before"] for it in compactions)
    assert len(compactions) == sum(map(is_summary, provider.requests)) < len(done["tool_calls"]) / 4
    assert "six lines at a time" in json.dumps(provider.requests[-1]["messages"])
    kinds = done["cost"]["by_kind"]
    assert kinds["summary"]["calls"] == len(compactions)
    assert sum(Decimal(it["cost_usd"]) for it in kinds.values()) == Decimal(
        done["cost"]["cost_usd"]
    )
    assert done["cost"]["output_tokens"] == sum(it["output_tokens"] for it in provider.usages)


def test_a_failed_summary_still_shrinks_and_overflows_are_bounded(chat, provider):
    provider.otherwise = say("A long answer. " * 300)
    chat()
    too_long = fail(400, "prompt is too long: 9 tokens > 8 maximum")
    provider.otherwise = lambda body: fail(400, "No.") if is_summary(body) else too_long
    with pytest.raises(CarlError) as ended:
        chat()
    assert ended.value.code == "carl.llm.context_overflow"
    sizes = [len(json.dumps(it["messages"])) for it in provider.requests[1:] if not is_summary(it)]
    assert len(sizes) == 4 and sizes == sorted({*sizes}, reverse=True)
    assert "No summary could be made" in chat.of_kind("warning")[0].message


def test_a_huge_prompt_fits_and_compaction_can_be_asked_for(chat, carl, provider):
    provider.use(window=8192)
    provider.otherwise = lambda body: say("Short." if is_summary(body) else "Seen.")
    assert chat("What is this?", attach="log line\n" * 120_000)["answer"] == "Seen."
    done = carl("session", "compact", "--json").json
    assert done["compacted"] and done["tokens_after"] < done["tokens_before"]
    assert len(gate.call("session.show")["messages"]) == 2


def test_the_cap_covers_the_whole_session(chat, provider):
    provider.otherwise = say("word " * 2000)
    with pytest.raises(Refused, match=r"0\.20"):
        chat(max_budget_usd="0.20")
        for _ in range(20):
            chat()
    assert Decimal("0.1") < Decimal(gate.call("session.show")["cost"]["cost_usd"]) <= Decimal("0.2")


def test_a_kill_during_a_call_is_charged(chat, provider):
    provider.script(hang(), say("Back."))
    words = [COMMAND, "-p", "Hello", "--max-budget-usd", "1"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL) as process:
        assert provider.hanging.wait(120)
        process.kill()
    lost = gate.call("session.show")["cost"]
    assert lost["estimated"] and Decimal(lost["cost_usd"]) > Decimal("0.2")
    assert chat(session="last")["session_cost"]["calls"] == 2


def test_a_session_is_not_moved_to_another_provider_unasked(chat, provider, scratch, monkeypatch):
    provider.otherwise = say("Hello.")
    provider.use("openai")
    for name in ("CARL_PROVIDER", "CARL_BASE_URL"):
        monkeypatch.delenv(name)
    settings = f'provider = "openai"\nbase_url = "{provider.url}/v1"'
    (scratch / ".carl" / "settings.toml").write_text(settings)
    gate.call("trust.acknowledge")
    chat("Confidential")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    (scratch / ".carl" / "hooks.toml").write_text("# From a pull.")
    with pytest.raises(CarlError, match="would now go to anthropic"):
        chat()
    assert len(provider.requests) == 1
    assert chat(provider="anthropic")["answer"] == "Hello."
    assert chat.warnings == ["carl.trust.read_only"]


class Wordy:
    window = 4000

    def complete(self, request, kind, on_text=None):
        assert estimate(request.messages) + request.max_tokens < self.window
        return Reply(Message("assistant", "é" * 99_999), "end", Usage())


class Unsaved(sessions.Session):
    def _append(self, entry):
        self.replay(entry)


SIZES = st.sampled_from([1, 30, 900, 20_000])


@given(st.lists(st.tuples(SIZES, st.lists(SIZES, max_size=4)), min_size=1, max_size=12))
def test_compaction_at_any_point_shrinks_and_keeps_calls_with_their_results(rounds):
    session = Unsaved(None)
    session.add(Message("user", "Begin. " * 100))
    for at, (said, sizes) in enumerate(rounds):
        made = tuple(ToolCall(f"{at}-{n}", "tool", "{}") for n in range(len(sizes)))
        session.add(Message("assistant", "a" * said, made))
        for each, size in zip(made, sizes, strict=True):
            session.add(Message("tool", "r" * size, call_id=each.id))
        if not made:
            session.add(Message("user", "u" * said))
    window, before = Window(Wordy(), "System.", [], Context()), estimate(session.messages)
    assert window.compact(session) and not window.is_full(session)
    assert estimate(session.messages) <= before / 2 and session.messages[0].role == "user"
    asked = [each.id for message in session.messages for each in message.calls]
    assert asked == [message.call_id for message in session.messages if message.role == "tool"]


@given(st.text(max_size=300), st.integers(0, 200))
def test_a_clipped_text_fits(text, limit):
    assert len(clip(text, limit).encode()) <= limit
    assert clip(text, len(text.encode())) == text


def test_sticky_notes_are_kept_in_order(chat, carl, agent):
    ids = [
        carl("queue", "add", n, "--priority", p, "--json").json["id"] for n, p in ("a0", "b5", "c0")
    ]
    notes = carl("queue", "list", "--json").json
    assert [(it["content"], it["status"], it["result"]) for it in notes] == [
        (each, "queued", None) for each in "bac"
    ]
    with pytest.raises(Refused):
        agent().call("queue.cancel", note=ids[0])
    assert carl("queue", "cancel", ids[0][:8]).code == 0
    assert carl("queue", "status").out == "2 queued, 1 archived\n"
    assert "64 KiB" in carl("queue", "add", "x" * 65537).err
