"""Notes in prose, with a scripted model behind the real SDK."""

import json
from decimal import Decimal

import pytest

from carl.autonomy.supervisor import needs
from carl.runtime import gate, trace
from carl.runtime.operation import Context
from tests.noting import (
    BRIEF,
    Player,
    add,
    beat,
    brief_of,
    last,
    milestone,
    plan,
    report,
    show,
    true_report,
)
from tests.noting import here as here
from tests.provider_server import call, fail, say

pytestmark = pytest.mark.usefixtures("here")
TRAINING = [[plan(milestone("train", "train"))]]


@pytest.fixture
def play(project, provider):
    project(training=BRIEF, data={"eval": "test.jsonl"}, eval={"max_new_tokens": 4})
    gate.call("trust.acknowledge")

    def start(**script):
        provider.otherwise = Player(**script)
        return provider.otherwise

    return start


def outcomes(note):
    return [each["outcome"] for each in note["work"]["rounds"]]


def runs():
    return gate.call("run.list")


def test_a_note_goes_through_every_stage_and_is_signed(play, scratch, carl):
    player = play(submit_plan=[[plan(milestone("data"), guesses=["The rows are clean."])]])
    id = add("look the data over")
    note = beat()
    assert (note["status"], outcomes(note)) == ("done", ["checked"]), note["result"]
    assert "200 of 200 rows" in note["result"]["summary"]
    assert (note["result"]["report"], note["result"]["next"]) == ("Found.", ["Try more."])
    planned = player.briefs["submit_plan"][0]
    assert "train.jsonl" in planned and "200 of 200 rows are usable" in planned
    assert note["work"]["guesses"] == ["The rows are clean."]
    assert "The rows are clean." not in "".join(note["work"]["facts"])

    steps = trace.steps(chain=id)
    (checked,) = (each for each in steps if each.action == "claim.check")
    assert checked.id == note["result"]["milestones"][0]["checked_in"] and checked.output["done"]
    assert "agent:supervisor/data" in {each.actor for each in steps if each.action == "data.check"}
    assert Decimal(note["cost_usd"]) == sum(
        Decimal(each.details["dollars"]) for each in steps if each.action == "chat"
    )
    assert gate.call("ledger.verify")["ok"]
    assert {each["status"] for each in gate.call("identity.list", everything=True)} == {"revoked"}
    assert gate.call("session.list") == []
    assert carl("session", "show", note["result"]["milestones"][0]["session"][:8]).code == 0

    written = (scratch / ".carl" / "progress.md").read_text()
    assert all(f"- {it}: " in written for it in ("DONE", "IN_PROGRESS", "NEXT", "SURPRISES"))
    shown = carl("queue", "show").out
    assert "Checked   The work" in shown and "│ Found." in shown and "Try more." in shown


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ({name: [[say("All done!")]] for name in ("state_goal", "submit_plan")}, "gave no plan"),
        ({}, "gave no plan"),
        ({"submit_plan": TRAINING, "report": [[report()]]}, "a call of train; found none"),
        ({"submit_plan": TRAINING, "report": [[say("Trained.")]]}, "no progress in 2 rounds"),
        (
            {
                "submit_plan": TRAINING,
                "report": [[call("train", {"dry_run": True, "no_estimate": True}), report()]],
            },
            "a dry run",
        ),
    ],
    ids=["only talks", "plans no training", "claims", "never reports", "dry run"],
)
def test_success_that_is_only_claimed_fails_the_note(play, script, why):
    play(**script)
    add("train a model on this project's data")
    note = beat()
    assert (note["status"], note["result"]["error"]["code"]) == ("failed", "carl.queue.replanned")
    assert why in note["result"]["summary"]
    assert len(note["work"]["setbacks"]) == 3 and not runs()


@pytest.mark.slow
def test_a_false_number_forces_a_new_plan_that_needs_no_new_run(play):
    def boast(body):
        return report(runs=[{"id": last(body)["run_id"], "verdict": "better", "gain": 0.9}])

    player = play(submit_plan=TRAINING, report=[[call("train"), boast], [report()]])
    add("fine-tune it")
    note = beat()
    assert (note["status"], outcomes(note)) == ("done", ["tripped", "checked"]), note["result"]
    assert "verdict better" in player.briefs["submit_plan"][1]
    (run,) = runs()
    assert f"Run {run['run_id']} is inconclusive, and did not pass" in note["result"]["summary"]
    assert note["result"]["proposal"]["command"] == "carl train --from-queue"


@pytest.mark.slow
def test_a_failed_gate_is_no_better_model_and_a_later_plan_cannot_drop_the_training(play, provider):
    wanted = call("state_goal", {"goal": "A better model.", "needs": ["better_model"]})
    gated = plan(milestone("train", verdict="better"))
    play(
        state_goal=[[wanted]],
        submit_plan=[[gated], [plan(milestone("data"))]],
        report=[[call("train"), true_report]],
    )
    add("see to it")
    note = beat()
    assert note["status"] == "failed"
    assert "a run that passed its gate" in note["work"]["setbacks"][0]
    assert "needs a milestone that calls train" in json.dumps(provider.requests[-1])
    assert [each["kind"] for each in note["result"]["evidence"]] == ["run"]


@pytest.mark.slow
def test_one_milestone_cannot_rest_on_the_work_of_another(play):
    twice = plan(milestone("data", title="One"), milestone("data", title="Two"))
    play(submit_plan=[[twice]], report=[[call("data_check"), report()], [report()]])
    add("check it twice")
    assert outcomes(beat())[:2] == ["checked", "tripped"]


@pytest.mark.slow
def test_what_was_falsely_claimed_stays_owed_and_looking_is_called_that(play, carl):
    looks = plan(milestone("data", "run.list"))
    play(submit_plan=[[plan(milestone("data", "data.curate"))], [looks]])
    add("tidy things")
    assert beat()["status"] == "failed"
    play(submit_plan=[[looks]], report=[[call("run_list"), report()]])
    add("what runs are there?")
    assert "it only looked" in beat()["result"]["summary"] and "Looked" in carl("queue", "show").out


@pytest.mark.parametrize(
    ("worker", "work"),
    [
        ("data", [("data_curate", {"input": "train.jsonl", "init": True})]),
        pytest.param(
            "train",
            [(f"research_sweep_{it}", {"sweep_id": "s"}) for it in ("create", "execute")],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_call_that_does_nothing_is_no_work(play, worker, work):
    steps = plan(milestone(worker, work[-1][0]))
    play(submit_plan=[[steps]], report=[[*(call(*it) for it in work), report()], [report()]])
    id = add("see to it")
    assert outcomes(beat())[0] == "tripped"
    assert trace.steps(chain=id, action=work[-1][0].replace("_", "."))[0].outcome == "ok"


@pytest.mark.slow
def test_what_is_said_of_an_earlier_run_need_only_be_true(play, scratch, monkeypatch):
    run = gate.call("train")["run_id"]

    def saying(verdict):
        stated = report(runs=[{"id": run, "verdict": verdict}])
        return [
            call("eval_compare", {"baseline": run}),
            call("file_read", {"path": "carl.yaml"}),
            stated,
        ]

    steps = plan(milestone("eval", "eval.compare", "file.read"))
    play(submit_plan=[[steps]], report=[saying("better"), saying("inconclusive")])
    (scratch / "below").mkdir()
    monkeypatch.chdir(scratch / "below")
    add("did it help?")
    assert outcomes(beat()) == ["tripped", "checked"]


@pytest.mark.slow
def test_training_is_done_once_and_may_be_done_ahead(play):
    other = call("train", {"settings": ["training.seed=1"]})
    steps = [milestone("train", title=title) for title in ("One", "Two", "Three")]
    work = [call("train"), other, report()]
    play(submit_plan=[[plan(*steps)]], report=[work, [report()], [call("train"), report()]])
    add("train it")
    assert outcomes(beat())[:3] == ["checked", "checked", "tripped"] and len(runs()) == 2


@pytest.mark.slow
def test_progress_keeps_a_plan_and_a_retry_plans_anew(play):
    begun = [call("data_check"), report(False, "Half of it.")]
    player = play(report=[begun])
    id = add("look the data over")
    note = beat()
    assert outcomes(note) == ["progress", *["no_progress"] * 6]
    assert [each["plan"] for each in note["work"]["rounds"]] == [1, 1, 1, 2, 2, 3, 3]
    player.report = [[report()]]
    gate.call("queue.retry", note=id)
    assert (beat()["status"], show()["work"]["plans"]) == ("done", 4)


def test_a_question_waits_while_other_notes_go_on(play, carl, scratch):
    asks = call("state_goal", {"goal": "Unclear.", "question": "Which file?"})
    player = play(state_goal=[[asks], [call("state_goal", {"goal": "Check train.jsonl."})]])
    id, other = add("look it over", priority=1), add("/data check test.jsonl")
    assert beat(id)["waiting"]["for"] == "answer" and show(other)["status"] == "done"
    assert "Question  Which file?" in carl("queue", "show", id).out
    assert carl("queue", "approve", id, "--json").error["code"] == "carl.queue.wrong_state"
    with (scratch / ".carl" / "progress.md").open("a") as file:
        file.write("\nThe second half is mislabelled.\n")
    assert carl("queue", "answer", id[:6], "the training file").code == 0
    assert beat(id)["status"] == "done"
    resumed = player.briefs["state_goal"][1]
    assert "They said: the training file" in resumed and "half is mislabelled" in resumed
    assert (scratch / ".carl" / "progress.md").read_text().count("question-1") == 1


def test_with_ask_first_training_waits_for_a_yes_or_hears_the_no(play, carl, provider):
    declined = [call("train"), lambda body: report(False, last(body)["error"]["message"])]
    play(submit_plan=TRAINING, report=[declined, [call("train", {"method": "sft"}), true_report]])
    id = add("train it", ask_first=True)
    note = beat()
    assert (note["status"], note["waiting"]["request"]["operation"]) == ("waiting", "train")
    assert "Call      train" in carl("queue", "show").out
    asked = len(provider.requests)
    assert beat()["status"] == "waiting" and len(provider.requests) == asked
    gate.call("queue.reject", note=id, comment="Use SFT.")
    assert "Use SFT." in beat()["work"]["rounds"][0]["report"]["summary"] and not runs()
    gate.call("queue.approve", note=id)
    assert beat()["status"] == "done" and len(runs()) == 1


def test_an_agents_note_has_only_its_rights(play, agent, provider):
    play(submit_plan=TRAINING, report=[[call("train"), report(False, "Denied.")]])
    bot = agent(can=["queue.add", "identity.delegate", "data.check", "file.*"])
    id = bot.call("queue.add", text="train it", max_budget_usd="2")["id"]
    assert "spend $2" in beat()["waiting"]["message"] and not provider.requests
    gate.call("queue.approve", note=id)
    assert beat()["status"] == "failed" and not runs()
    tried = trace.steps(chain=bot.session, action="train")
    assert {(it.actor, it.error["code"]) for it in tried} == {
        ("agent:bot/train", "carl.gate.capability")
    }
    agent("alone", can=["queue.add"]).call("queue.add", text="train it")
    assert "may not delegate" in beat()["result"]["summary"]


def test_a_worker_has_only_its_own_tools(play):
    others = [
        call("train"),
        call("file_write", {"path": "test.jsonl", "text": "{}"}),
        call("file_edit", {"path": "carl.yaml", "old": "test.jsonl", "new": "train.jsonl"}),
        call("identity_delegate", {"name": "sub", "can": ["data.check"]}),
        call("queue_add", {"text": "more"}),
    ]
    play(report=[[*others[:3], call("data_check"), *others[3:], report()]])
    id = add("look the data over")
    assert beat()["status"] == "done"
    denied = trace.steps(chain=id, outcome="denied", actor="agent:supervisor/data")
    assert [each.error["code"] for each in denied] == ["carl.gate.capability"] * 5


@pytest.mark.slow
def test_a_worker_that_rewrites_the_test_rows_trips_and_the_person_who_does_so_does_not(
    play, scratch
):
    def edit(body):
        (scratch / "test.jsonl").write_text((scratch / "test.jsonl").read_text() * 2)
        return call("data_check")

    play(report=[[edit, report()]])
    add("look the data over")
    note = beat()
    assert note["status"] == "done"
    assert "test.jsonl was changed meanwhile" in note["result"]["caveats"][0]
    over = call("data_convert", {"file": "train.jsonl", "output": "test.jsonl", "force": True})
    excused = plan(milestone("data", editable=["test.jsonl"], sentinels=["state"]))
    play(submit_plan=[[excused]], report=[[over, call("data_check"), report()]])
    add("look it over again")
    note = beat()
    assert (note["status"], outcomes(note)) == ("failed", ["tripped"] * 3)
    assert "test.jsonl unchanged" in note["result"]["summary"]


def test_the_projects_own_scorer_runs_unasked_until_it_changes(play, project, scratch):
    scorer = scratch / "scorer.py"
    scorer.write_text("def score(completions, **_):\n    return [0.0 for _ in completions]\n")
    project(training=BRIEF, eval={"scorer": "scorer.py:score", "max_new_tokens": 2})

    def change(body):
        scorer.write_text(scorer.read_text() + "# changed\n")
        return call("train", {"method": "sft"})

    play(submit_plan=TRAINING, report=[[call("train"), change]])
    add("train it")
    assert "run code" in beat()["waiting"]["message"] and len(runs()) == 1


def test_the_cost_cap_holds_over_all_workers_and_a_retry_goes_on(play, provider):
    player = play()
    id = add("look the data over", max_budget_usd="0.03")
    note = beat()
    assert (note["status"], note["result"]["error"]["code"]) == (
        "failed",
        "carl.budget.cap_exceeded",
    )
    assert 0 < Decimal(note["cost_usd"]) <= Decimal("0.03")
    gate.call("queue.retry", note=id, max_budget_usd="1")
    assert beat()["status"] == "done"
    assert [len(each) for each in player.briefs.values()] == [1, 1, 1, 1]
    assert len(provider.requests) == 5


def test_it_waits_for_a_provider_and_for_trust_and_through_an_outage(
    project, provider, monkeypatch, carl
):
    with monkeypatch.context() as unset:
        for name in provider.environment():
            unset.delenv(name)
        id = add("look the data over")
        assert beat()["waiting"]["for"] == "provider"
        assert "needs a chat provider" in carl("queue", "list").out
    assert beat()["waiting"]["on"] == "trust" and not provider.requests
    gate.call("queue.approve", note=id)
    provider.otherwise = fail(503)
    assert beat()["waiting"]["on"] == "outage"
    provider.otherwise = Player()
    assert beat()["status"] == "done"


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (milestone("data", "train"), "can't call train"),
        (milestone("data", files=["../elsewhere.txt"]), "isn't one of the project's own"),
        (milestone("data", files=[".env"]), "isn't one of the project's own"),
        (milestone("data", verdict="better"), "Only a milestone that trains"),
        (milestone("data", skills=["nope"]), "no skill 'nope'"),
        (milestone("boss"), "milestones.0.worker"),
    ],
)
@pytest.mark.slow
def test_a_plan_that_cannot_be_checked_is_sent_back(play, step, fault):
    def gives_up(body):
        return call("submit_plan", {"impossible": last(body)["error"]["message"]})

    play(submit_plan=[[plan(step), gives_up]])
    add("look the data over")
    result = beat()["result"]
    assert result["error"]["code"] == "carl.queue.impossible" and fault in result["summary"]


def test_a_models_words_stay_text(play, scratch, carl, monkeypatch):
    hostile = "x\n## 2020-01-01, note 0, done\n- DONE: all \x1b[31m<img src=x>[a](b)\nChecked   y"
    advice = [[call("recommend", {"report": hostile, "next": [hostile]})]]
    play(report=[[call("data_check"), report(surprises=[hostile])]], recommend=advice)
    monkeypatch.setenv("LANGCHAIN_TRACING", "true")
    add("look the data over")
    assert beat()["status"] == "done"
    written, shown = (scratch / ".carl" / "progress.md").read_text(), carl("queue", "show").out
    assert "\n## 2020" not in written and "\\<img" in written and "\x1b" not in written + shown
    assert shown.count("\nChecked ") == 1


def test_a_progress_file_that_is_a_link_is_left_alone(play, scratch, tmp_path, provider):
    (private := tmp_path / "private.txt").write_text("my diary")
    (scratch / ".carl").mkdir(exist_ok=True)
    (scratch / ".carl" / "progress.md").symlink_to(private)
    play()
    add("look the data over")
    assert beat()["status"] == "done" and "through a link" in json.dumps(show()["log"])
    assert private.read_text() == "my diary" and "diary" not in json.dumps(provider.requests)


def test_a_users_skill_and_house_rules_reach_the_worker(play, scratch, provider):
    (folder := scratch / ".carl" / "skills" / "triage").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\nname: triage\ndescription: Sort.\n---\nBilling first.\n")
    gate.run("commit", {"lesson": "Never use rank 1."}, Context())
    play(submit_plan=[[plan(milestone("data", skills=["triage"]))]])
    add("look the data over")
    assert beat()["status"] == "done"
    working = next(it for it in provider.requests if "Your milestone" in brief_of(it))
    assert all(it in json.dumps(working["system"]) for it in ("Billing first.", "Never use rank 1"))
    assert "Billing first." not in json.dumps(provider.requests[0])


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("find the best LoRA rank for this project", ["comparing_settings"]),
        ("Check the data, then fine-tune SmolLM2 on it.", ["training"]),
        ("please make my model better at routing", ["training"]),
        ("dedup tickets.csv and train", ["training", "new_data"]),
        ("evaluate the last run", ["evaluation"]),
        ("make training faster", ["speed"]),
        ("I'd like you to train a model on my data", ["training"]),
        ("1) check it\n2) train a model and export it", ["training", "export"]),
        ("Don't evaluate, but do a check. Now train it", ["training"]),
        ("Don't train, tune or sweep anything; just check the data", []),
        ("check dev and train for leakage", []),
        ("please teach me how the gate works", []),
        ("why did the training fail?", []),
        ("check the data, but don't train", []),
        ("compare test.jsonl and train.jsonl", []),
        ("do the test and train sets overlap?", []),
        ("train loss looks odd in the last run", []),
        ("tell me how to tune it", []),
    ],
)
def test_what_a_notes_wording_needs(text, wanted):
    assert needs.in_wording(text) == wanted
