"""Chats and notes are kept as trajectories, and failures that recur leave a proposal."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from carl.agent import conditions, sessions
from carl.agent.trajectories import closings, keeping, reading
from carl.runtime import deployments, gate, trace
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Interrupted
from carl_core.steps import Chain
from tests.chatting import Chat, is_summary
from tests.noting import Player, add, beat, milestone, plan, report, show
from tests.noting import here as here
from tests.provider_server import call, calls, fail, say

slow = pytest.mark.slow
BAD = "carl.usage.invalid"


@pytest.fixture(autouse=True)
def trusted(scratch):
    (scratch / ".carl").mkdir()
    (scratch / "a.txt").write_text("apples\n")
    gate.call("trust.acknowledge")


@pytest.fixture
def observed(monkeypatch):
    seen, real = [], deployments.observe

    def observe(context, project, unit, score):
        seen.append((unit, score))
        real(context, project, unit, score)

    monkeypatch.setattr(deployments, "observe", observe)
    return seen


def recorded():
    return [*reading.recorded(None, pytest.fail)]


def read(path="a.txt"):
    return call("file_read", {"path": path})


def fumble(provider, times, chat=None):
    wrong = [("file_read", {"file": f"{n}.txt"}) for n in range(times)]
    provider.script(calls(*wrong), say("I can't."))
    (chat := chat or Chat())("Read it.")
    return chat


def test_a_turn_is_a_step_that_names_its_decisions_and_holds_no_text(provider, scratch, observed):
    provider.script(call("file_read", {"file": "a.txt"}), read(), say("Apples."), say("Welcome."))
    chat = Chat()
    chat("What is in the file?")
    chat("Thanks.")
    first, second = recorded()
    assert (first.source, first.project, first.model) == ("chat", str(scratch), "test-model")
    assert (first.succeeded, first.failures) == (True, (BAD,))
    assert [(it.message, it.outcome) for it in first.decisions] == [(1, "schema_error"), (3, "ok")]
    taken = trace.steps(chain=chat.session, action="file.read")
    assert [it.step for it in first.decisions] == [it.id for it in taken]
    sent = provider.requests[-1]
    assert first.system == sent["system"][0]["text"]
    assert [it.name for it in first.tools] == [it["name"] for it in sent["tools"]]
    assert (second.history, second.request) == (first.messages, "Thanks.")
    assert observed == [(chat.session, 1), (chat.session, 1)]

    kept = json.dumps([it.to_dict() for it in trace.steps(action="trajectory")])
    assert first.id in kept and not any(word in kept for word in ("pples", "What is", "a.txt"))
    shown = gate.call("presence", chain=chat.session)["recent_actions"]
    assert "trajectory" not in [it["action"] for it in shown]
    sessions.delete(chat.session)
    assert recorded() == []


@slow
@pytest.mark.parametrize(
    ("replies", "succeeded", "failures"),
    [
        ([read("b.txt"), say("It says pears.")], False, ("carl.file.not_found",)),
        ([say("")], False, ("carl.agent.empty",)),
        ([read()] * 3, False, ("carl.agent.repeating",)),
        ([call("trajectory"), say("No.")], False, ("carl.tool.unknown",)),
        ([call("process_run", {"argv": ["true"]}), say("May I?")], None, ()),
    ],
)
def test_what_is_the_agents_failure(provider, observed, replies, succeeded, failures):
    provider.script(*replies)
    (chat := Chat())("Do it.")
    (found,) = recorded()
    assert (found.succeeded, found.failures) == (succeeded, failures)
    assert observed == ([] if succeeded is None else [(chat.session, 0)])


@slow
def test_an_outage_or_ctrl_c_is_kept_and_is_no_failure(provider, observed):
    def interrupt(event):
        chat.context.stop_requested |= event.kind == "tool_result"

    provider.script(fail(401), calls(("file_read", {"path": "a.txt"}), ("file_list", {})))
    chat = Chat(on_event=interrupt)
    with pytest.raises(CarlError):
        chat("One.")
    with pytest.raises(Interrupted):
        chat("Two.")
    found = recorded()
    assert [(it.request, it.succeeded, it.failures) for it in found] == [
        ("One.", None, ()),
        ("Two.", None, ()),
    ]
    assert [it.outcome for it in found[1].decisions] == ["ok", "not_run"]
    assert len(trace.steps(action="trajectory")) == 2 and not observed


@slow
def test_what_was_sent_is_known_across_compactions(provider, scratch):
    provider.use("openai", window=8192)
    for n in range(12):
        (scratch / f"{n}.txt").write_text(f"word{n} " * 300)
    replies = iter([*(read(f"{n}.txt") for n in range(12)), *[say("Long. " * 600)] * 6])
    provider.otherwise = lambda body: say("A summary.") if is_summary(body) else next(replies)
    chat = Chat()
    for n in range(6):
        chat(f"Request {n}.")
    found = recorded()
    assert found[0].compactions and len(chat.of_kind("compaction")) > len(found[0].compactions)
    told = [
        [each.text for each in it.sent_before(at)]
        for it in found
        for at, message in enumerate(it.messages)
        if message.role == "assistant"
    ]
    sent = [it["messages"][1:] for it in provider.requests if not is_summary(it)]
    squeezed = [["".join("".join(each).split()) for each in told]]
    assert squeezed == [["".join("".join(m["content"] or "" for m in it).split()) for it in sent]]
    rows = gate.call("trace.export")
    taught = [m for it in rows for m in it["messages"] if m["role"] == "assistant"]
    assert sum("weight" not in each for each in taught) == 18


@slow
def test_a_chat_of_the_released_version_is_read_and_goes_on(provider):
    provider.script(read("b.txt"), read(), say("Apples."), say("Welcome."))
    (chat := Chat())("What is in the file?")
    log = sessions.folder_of(chat.session) / sessions.LOG
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    plain = ({key: it for key, it in each.items() if key != "outcome"} for each in entries)
    log.write_text("".join(json.dumps(each) + "\n" for each in plain))
    with transaction() as db:
        db.execute("DELETE FROM steps WHERE action = 'trajectory'")
    chat("Thanks.")
    old, new = recorded()
    assert (old.succeeded, old.failures, old.system) == (True, ("carl.file.not_found",), "")
    assert [(it.operation, it.outcome) for it in old.decisions][1] == ("file.read", "ok")
    assert new.system and len(gate.call("trace.export")) == 2


def test_bookkeeping_that_fails_keeps_the_answer(provider, monkeypatch):
    def full(closing):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(closings, "keep", full)
    provider.script(say("Four."))
    assert (chat := Chat())("Two and two?")["answer"] == "Four."
    assert chat.warnings == ["carl.trajectory.lost"]


@slow
@pytest.mark.usefixtures("here")
def test_a_worker_is_judged_by_the_supervisors_check(provider, project, observed):
    project()
    provider.otherwise = Player(report=[[report()], [call("data_check"), report()]])
    id = add("look the data over")
    assert beat()["status"] == "done"
    workers = [it for it in recorded() if it.actor.endswith("/data")]
    assert [(it.source, it.succeeded, it.failures) for it in workers] == [
        ("note", False, ("carl.agent.report_refused",)),
        ("note", True, ()),
    ]
    assert trace.find(workers[1].decisions[0].step).action == "data.check"
    assert observed == [(id, 0), (id, 1)]


@slow
@pytest.mark.usefixtures("here")
def test_a_task_that_is_taken_up_again_is_one_trajectory(provider, project):
    project()
    outage = iter([fail(401)])
    task = [call("data_check"), lambda body: next(outage, None) or report()]
    provider.otherwise = Player(submit_plan=[[plan(milestone("data"))]], report=[task])
    id = add("look the data over")
    assert beat()["status"] == "waiting"
    (before,) = (it for it in recorded() if it.actor.endswith("/data"))
    assert (before.succeeded, before.failures) == (None, ())
    gate.call("queue.retry", note=id)
    assert beat()["status"] == "done"
    (after,) = (it for it in recorded() if it.actor.endswith("/data"))
    assert (after.id, after.succeeded) == (before.id, True) and after.decisions[0].step


@slow
@pytest.mark.usefixtures("here")
def test_a_note_of_commands_is_a_trajectory_of_calls(scratch):
    id = add("/file read a.txt\n/file read b.txt")
    assert beat()["status"] == "failed"
    (failed,) = recorded()
    assert (failed.source, failed.session, failed.succeeded) == ("note", id, False)
    (scratch / "b.txt").write_text("pears")
    gate.call("queue.retry", note=id)
    beat()
    (found,) = recorded()
    assert (found.id, found.succeeded, found.messages) == (failed.id, True, ())
    assert [it.outcome for it in found.decisions] == ["ok", "error", "ok"]
    assert json.loads(found.decisions[0].call.arguments)["path"] == "a.txt"


def test_a_stretch_of_any_chain_can_be_closed(scratch):
    chain = Chain("abc", "agent:guest", trace.keep)
    with chain.step("run.list"):
        pass
    began = time.time()
    with chain.step("file.read", {"path": "a.txt"}):
        pass
    keeping.close_calls(Context(), chain, source="mcp", project=scratch, began=began, stop="done")
    (found,) = recorded()
    assert (found.source, found.succeeded) == ("mcp", True)
    assert [it.operation for it in found.decisions] == ["file.read"]


@slow
def test_five_failures_of_a_kind_leave_one_note_that_waits(provider, carl):
    fumble(provider, 4)
    provider.script(read("b.txt"), say("No."))
    Chat()("Another kind.")
    assert gate.call("queue.list") == []
    chat = fumble(provider, 1)
    (note,) = gate.call("queue.list")
    assert (note["content"], note["status"]) == ("/evolve run --target tool_use", "waiting")
    ids = [it.id for it in recorded() if BAD in it.failures]
    assert note["proposal"]["evidence"] == {"kind": BAD, "count": 5, "trajectories": ids}
    assert f"carl queue approve {note['id'][:8]}" in chat.of_kind("proposal")[0].message
    assert ids[0][:8] in carl("queue", "show", note["id"]).out

    assert not fumble(provider, 5).of_kind("proposal")
    assert beat()["status"] == "waiting"
    assert gate.call("queue.reject", note=note["id"])["status"] == "archived"
    fumble(provider, 4)
    assert len(gate.call("queue.list", everything=True)) == 1
    fumble(provider, 1)
    assert [it["status"] for it in gate.call("queue.list")] == ["waiting"]


@slow
@pytest.mark.usefixtures("here")
def test_a_proposal_runs_only_once_it_is_approved(provider):
    fumble(provider, 5)
    id, asked = show()["id"], len(provider.requests)
    gate.call("queue.reject", note=id)
    gate.call("queue.retry", note=id)
    assert beat()["status"] == "waiting"
    (looked,) = trace.steps(action="evolve.run")
    assert len(provider.requests) == asked and looked.input["dry_run"]
    gate.call("queue.approve", note=id)
    provider.otherwise = fail(400)
    beat()
    _, step = trace.steps(action="evolve.run")
    assert (step.input["target"], step.input["max_usd"]) == ("tool_use", "5.000000")
    assert step.details["admitted"] and len(provider.requests) > asked, step.error


@slow
def test_no_note_for_old_failures_another_project_or_the_suite(provider, monkeypatch, tmp_path):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: time.time_ns() / 1e9 - 3601)
        fumble(provider, 4)
    fumble(provider, 4)
    assert gate.call("queue.list") == []
    (tmp_path / "other" / ".carl").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "other")
    fumble(provider, 4)
    with conditions.imposed(conditions.Conditions(most_turns=10)):
        fumble(provider, 5)
    assert gate.call("queue.list") == []


def test_a_proposal_is_not_the_persons_last_note():
    own = add("/run list")
    gate.call("queue.hold", text="/evolve run --target role", why="It fails.")
    assert show()["id"] == own


@slow
def test_racing_proposals_leave_one_note():
    def hold(_):
        return gate.call("queue.hold", text="/evolve run --target role", why="It fails.")

    with ThreadPoolExecutor(4) as pool:
        assert sum(map(bool, pool.map(hold, range(4)))) == 1
    assert len(gate.call("queue.list")) == 1
