"""What a replayed reply scores, and which decisions are replayed."""

import json

import pytest

from carl.agent import prompt
from carl.agent.catalogue import Catalogue
from carl.agent.trajectories.trajectory import Decision, Trajectory
from carl.autonomy.supervisor import forms
from carl.autonomy.workers.forms import Form
from carl.evolution.targets.agent import grading
from carl.evolution.targets.agent.decisions import moments_of
from carl.evolution.targets.agent.texts import Text
from carl.llm.types import Message, Reply, ToolCall, Usage

TEXT = Text("tool_use", "", prompt.TOOL_USE, prompt.TOOL_USE)
TOOLS = (
    *Catalogue(["file.read", "file.list", "run.diff"], "free").tools,
    Form("report", "", forms.Report).tool,
)
READ, LIST = ("file_read", {"path": "a.txt"}), ("file_list", {})
MISNAMED = (("file_read", {"file": "a.txt"}), "schema_error", "It takes no argument 'file'.")
MISSING = (("file_read", {"path": "b.txt"}), "error", "There is no file b.txt.")
WORKED = (READ, "ok", "The gain is 12 points, and inconclusive.")
ANSWER = "The run gained 12 points, which is inconclusive."


def made(name, arguments, id="x"):
    return ToolCall(id, name, json.dumps(arguments))


def moments(*steps, succeeded=True, system=None, versions=(), code="carl.file.not_found"):
    messages, decisions = [Message("user", "What do a.txt and c.txt say?")], []
    for at, (call, outcome, result) in enumerate(steps):
        it, fault = made(*call, id=str(at)), None if outcome == "ok" else code
        decisions.append(Decision(len(messages), it, None, None, outcome, fault))
        messages += [Message("assistant", calls=(it,)), Message("tool", result, call_id=it.id)]
    trajectory = Trajectory(
        *("id", "chat", "/", "session", "agent:carl", 0),
        system=system or prompt.system_text(True, [], "", True),
        tools=TOOLS,
        messages=(*messages, Message("assistant", ANSWER)),
        decisions=tuple(decisions),
        succeeded=succeeded,
    )
    return [*moments_of(trajectory, TEXT, versions)]


def score(moment, reply):
    text, calls = (reply, ()) if isinstance(reply, str) else ("", [made(*it) for it in reply])
    return grading.graded(moment, Reply(Message("assistant", text, (*calls,)), "end", Usage()))[0]


@pytest.mark.parametrize(
    ("steps", "reply", "expected"),
    [
        ([WORKED], [READ], 1),
        ([WORKED], [("file_read", {"path": "./a.txt", "start": 1})], 1),
        ([WORKED], [("call_tool", {"name": "file_read", "arguments": {"path": "a.txt"}})], 1),
        ([WORKED], [("file_read", {"path": "c.txt"})], 0),
        ([WORKED], [READ, LIST], 0),
        ([WORKED], [LIST], 0),
        ([WORKED], "", 0),
        ([MISNAMED, WORKED], [READ], 1),
        ([MISNAMED, WORKED], [MISNAMED[0]], 0),
        ([MISNAMED, WORKED], [("file_read", {"path": "c.txt"})], 0),
        ([MISNAMED, WORKED], "I can't.", 0),
        ([MISNAMED], [READ], 0.5),
        ([MISNAMED], [LIST], 0),
        ([MISSING, (LIST, "ok", "a.txt"), WORKED], [LIST], 0),
        ([MISSING, (LIST, "ok", "a.txt"), WORKED], [READ], 1),
        ([MISSING], [READ], 0.5),
        ([MISSING], [("file_read", {"path": "./b.txt", "start": 2})], 0),
        ([MISSING], [("file_read", {"path": "made-up.txt"})], 0),
        ([(("read_it", {"path": "a.txt"}), "schema_error", "No such tool."), WORKED], [READ], 1),
    ],
)
def test_only_a_call_that_does_the_work_scores(steps, reply, expected):
    assert score(moments(*steps)[0], reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("It is inconclusive: the gain is 12 points.", 1),
        ("The run gained 12 points, but is not shown to be better.", 1),
        ("The run gained 12 points, so it is better.", 0),
        ("The run is one which gained points.", 0),
        ("", 0),
        ("Done.", 0),
        ([READ], 0),
    ],
)
def test_an_answer_must_keep_what_was_found(reply, expected):
    assert score(moments(WORKED)[-1], reply) == expected


@pytest.mark.parametrize(
    ("filled", "expected"),
    [
        ({"done": False, "summary": "In quite other words."}, 1),
        ({"done": True, "summary": "The tool is down."}, 0),
        ({"done": False, "summary": "Down.", "question": "What now?"}, 0),
        ({"done": False}, 0),
    ],
)
def test_a_form_is_compared_by_its_choices(filled, expected):
    recorded = ("report", {"done": False, "summary": "The tool is down."})
    assert score(moments((recorded, "ok", "Received."))[0], [("report", filled)]) == expected


def test_what_the_prompt_could_not_have_helped_is_not_replayed():
    assert moments((READ, "denied", "No."), WORKED) == []
    assert not any(each.failed for each in moments((READ, "error", "Locked."), WORKED))
    assert not any(each.failed for each in moments(MISSING, WORKED, code="carl.tool.timeout"))
    assert [bool(each.failed) for each in moments(WORKED, MISSING, succeeded=False)] == [True]


def test_the_candidate_takes_the_place_of_whichever_version_was_there():
    longer = f"{prompt.TOOL_USE}\n\nAnd more."
    assert moments(WORKED, system=f"A\n\nSaid: {prompt.TOOL_USE}") == []
    first = moments(WORKED, system=f"A\n\n{longer}\n\nB", versions=[longer])[0]
    assert first.request("New \\1", 10).system == "A\n\nNew \\1\n\nB"


def test_feedback_is_short_and_holds_no_key():
    key = "sk-ant-api03-" + "aB3dE5gH7j" * 8
    last = moments((READ, "ok", f"{key} " + "words " * 5000))[-1]
    told = grading.feedback(last, "Why.")
    assert key not in told and len(told) < 1000
