"""Journeys in which a note is left, and the person goes away."""

import pytest

from carl.runtime import gate
from tests.noting import LEARNS, Player, milestone, plan, report, show, true_report, until
from tests.provider_server import call, hang


@pytest.fixture(autouse=True)
def no_heartbeat_is_left():
    yield
    gate.call("heartbeat.stop")


@pytest.mark.slow
def test_a_note_in_prose_ends_in_a_gated_model(start, project, provider):
    project(training=LEARNS, data={"eval": "test.jsonl"})
    steps = milestone("data", title="Check"), milestone("train", title="Train", verdict="better")
    provider.otherwise = Player(
        submit_plan=[[plan(*steps)]],
        report=[[call("data_check"), report()], [call("train"), true_report]],
    )
    carl = start("queue", "add", "train a model on my data, and tell me if it helped")
    carl.see("No heartbeat is running", "Trust this folder?")
    carl.enter("y")
    carl.see("Start a heartbeat")
    carl.enter("")
    assert carl.ended() == 0
    carl.close()

    until(lambda: show()["status"] not in ("queued", "processing"))
    (run,) = gate.call("run.list")
    assert run["gate"]["passed"] and show()["status"] == "done"
    later = start("queue", "show", lines=60)
    later.see("Checked   Train", f"Run {run['run_id']} is better", "Try more.")
    assert f"{run['gate']['candidate']:.1%}" in show()["result"]["summary"]


def test_a_provider_that_only_claims_success(start, settled, provider, monkeypatch):
    monkeypatch.delenv("CARL_REPL_HEARTBEAT")
    boast = report(summary="Trained: 99%!", runs=[{"id": "a1b2c3d4e5", "verdict": "better"}])
    provider.script(hang("Thinking it over"))
    provider.otherwise = Player(submit_plan=[[plan(milestone("train"))]], report=[[boast]])
    carl = start()
    carl.see_idle()
    carl.enter("hello")
    carl.see("Thinking it over")
    carl.enter("/sticky train a model on tickets.csv")
    carl.see(": failed.", "claimed as done", "Ctrl-C interrupts")
    assert show()["status"] == "failed" and not gate.call("run.list")
    assert "No heartbeat" not in carl.text and "99%" not in carl.text
