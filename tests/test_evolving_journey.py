"""From failures that recur to the prompt that prevents them, and what is told on the way."""

import json
from pathlib import Path

import pytest

from carl.runtime import deployments, gate, trace
from carl.runtime.operation import Context
from carl.runtime.watching import forwarding, metrics
from tests.camping import camp as camp
from tests.chatting import results
from tests.deploying import BETTER, KEY, approve, in_library, live, of_agent, waiting
from tests.forwarded import by_hand as by_hand
from tests.forwarded import consent, everything_in, rows
from tests.noting import Player, add, beat, milestone, plan, report, show
from tests.noting import here as here
from tests.provider_server import call
from tests.test_evolving_agent import HELPFUL, RULE, Cast, ask, diligent, reader, told
from tests.test_watching import collector as collector

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def trusted(scratch):
    gate.call("trust.acknowledge")


def test_five_failing_chats_end_in_a_better_next_turn(carl, provider):
    Cast(provider, diligent, HELPFUL)
    assert [len(ask(number)["tool_calls"]) for number in range(5)] == [2] * 5
    (note,) = carl("queue", "list", "--json").json
    assert "can't run yet" not in show(note["id"])["proposal"]["why"]
    assert carl("queue", "approve", note["id"]).code == 0
    assert carl("heartbeat", "run", "--until-empty").code == 0
    assert show(note["id"])["status"] == "done"
    assert "carl evolve approve" in " ".join(carl("queue", "show", note["id"]).out.split())
    assert RULE in " ".join(carl("evolve", "show").out.split()) and live("tool_use") is None
    assert carl("evolve", "approve", "last").code == 0
    assert len(ask(9)["tool_calls"]) == 1 and HELPFUL in told(provider.requests[-1])


@pytest.mark.usefixtures("here")
def test_a_note_with_too_few_examples_says_so_and_runs_later(carl, provider, monkeypatch):
    # The suite's notes train models, and this is about the recorded ones.
    monkeypatch.setattr("carl.evolution.targets.agent.tasks.playing_a_part", lambda *_: [])

    def check(body):
        got = results(body)
        if got and "kept" in got[-1]:
            return report()
        return call("data_check", {"file" if got or RULE in told(body) else "path": "rows.csv"})

    def work(numbers):
        assert beat([add(f"look at the rows of batch {n}") for n in numbers][-1])["result"]

    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"q{n},a{n}\n" for n in range(20)))
    Cast(provider, Player(submit_plan=[[plan(milestone("data"))]], report=[[check]]), RULE)
    work(range(5))
    (note,) = (it for it in gate.call("queue.list") if it["status"] == "waiting")
    assert note["content"] == "/evolve run --target worker.data"
    said = " ".join(carl("queue", "show", note["id"]).out.split())
    assert "can't run yet" in said and "more different requests" in said
    gate.call("queue.approve", note=note["id"])
    asked = len(provider.requests)
    assert beat(note["id"])["status"] == "failed" and len(provider.requests) == asked
    assert "more different requests" in " ".join(carl("queue", "show", note["id"]).out.split())
    work(range(5, 26))
    gate.call("queue.retry", note=note["id"])
    assert beat(note["id"])["status"] == "done"
    assert gate.call("evolve.show")["state"] == "awaiting_approval"


@pytest.mark.usefixtures("here")
def test_a_withdrawal_that_nobody_saw_leaves_a_note(carl, scratch, monkeypatch, tmp_path):
    approve(evolution := waiting(), canary=0.5)
    with monkeypatch.context() as server:
        server.chdir(tmp_path)
        for unit in map(str, range(150)):
            text = deployments.text_for(scratch, KEY, "Old.", unit)
            deployments.observe(Context(), None, unit, float(text == "Old."))
    (note,) = gate.call("queue.list")
    assert (note["status"], note["content"]) == ("waiting", f"/evolve show {evolution.id}")
    assert "is withdrawn: it scored 0.00" in " ".join(carl("queue", "list").out.split())
    gate.call("queue.reject", note=note["id"])
    assert gate.call("queue.list") == []


@pytest.mark.parametrize("target", ["task", "tool_use", "skill:code"])
def test_a_deployed_text_is_published_without_a_path(target, tmp_path, monkeypatch, scratch):
    (team := tmp_path / "team").mkdir()
    found = BETTER | {"scorer": f"{scratch}/score.py:right"}
    task = target == "task"
    made = waiting(base=tmp_path / "models/small", gate=found) if task else of_agent(target, "New.")
    name = approve(made)["name"]
    gate.call("genome.publish", artifact=name, to=str(team), publisher="ada")
    sent = "".join(file.read_text() for file in team.rglob("*") if file.is_file())
    assert "New." in sent and name in sent
    assert str(tmp_path) not in sent and "person:" not in sent
    monkeypatch.setenv("CARL_HOME", str(tmp_path / "bob"))
    gate.call("genome.pull", artifact=name, peer=str(team))
    assert "New." in in_library(name) and live(KEY if task else target) is None


def test_a_trajectory_goes_to_no_camp_or_collector(provider, camp, by_hand, collector):
    camp.login()
    consent()
    forwarding.install()
    Cast(provider, reader, HELPFUL)
    for number in range(5):
        ask(number)
    approve(of_agent("tool_use", "PRIVATE"))
    gate.call("ledger.replay")
    forwarding.stop()
    assert {("queue.hold",), ("evolve.deploy",)} < {*rows(camp, "SELECT action FROM steps")}
    spans = b"".join(body for _, _, body in collector.requests).decode(errors="replace")
    assert "file.read" in spans
    for sent in (everything_in(camp), spans):
        assert not [it for it in ("trajector", "ticket", "PRIVATE", str(Path.cwd())) if it in sent]


def test_a_trajectory_is_no_work_that_went_well(provider, carl):
    Cast(provider, reader, HELPFUL)
    session = ask(1)["session"]
    (closing,) = trace.steps(action="trajectory")
    counted = {each.labels["action"] for each in next(metrics.Steps().collect()).samples}
    assert "file.read" in counted and "trajectory" not in counted
    for step, is_known in ((trace.steps(action="file.read")[-1], True), (closing, False)):
        claim = json.dumps({"done": True, "evidence": [step.id]})
        trips = carl("claim", "check", claim, "--session", session, "--json").json["trips"]
        assert any(each["found"].startswith("only") for each in trips) == is_known, trips
