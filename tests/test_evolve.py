"""`carl evolve run` on a project's prompt, with a scripted proposer."""

import json
import re
import signal
import subprocess
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest

from carl.evolution.record import MOVES
from tests import tiny
from tests.conftest import COMMAND
from tests.evolving import HELPFUL, USELESS, WEAK, asked, prompt_in, proposing
from tests.evolving import promptable_model as promptable_model
from tests.evolving import task as task
from tests.provider_server import fail, hang, say

slow = pytest.mark.slow


def evolve(carl, *flags):
    return carl("evolve", "run", "--json", *flags)


def states(result):
    lines = (Path(result["run_dir"]) / "events.jsonl").read_text().splitlines()
    return [it["message"] for it in map(json.loads, lines) if it["kind"] == "state"]


def test_a_helpful_prompt_is_found_tested_approved_and_rolled_back(carl, task, provider, scratch):
    provider.script(*proposing(USELESS, HELPFUL))
    found = evolve(carl).json
    assert (found["state"], found["winner"], found["stopped_by"]) == (
        "awaiting_approval",
        HELPFUL,
        "perfect",
    )
    gate = found["gate"]
    assert (gate["n"], gate["baseline"], gate["candidate"], gate["verdict"]) == (30, 0, 1, "better")
    assert [each["result"] for each in found["rounds"]] == ["no_gain", "kept"]
    assert found["frontier"] == [1, 0]
    assert prompt_in(scratch) == WEAK

    for request in provider.requests:
        assert not request.get("tools")
        assert not [row for row in task.test if row["prompt"] in json.dumps(request)]
    assert asked(provider.requests[0]).count("The right answer: ") == 8

    shown = carl("evolve", "show").out
    assert f"-{WEAK}\n+{HELPFUL}" in shown and "0.0% to 100.0%" in shown
    files = [Path(found["run_dir"], f"test_{it}.jsonl") for it in ("current", "winner")]
    assert carl("eval", "compare", *files, "--json").json["low"] == gate["low"]

    assert carl("evolve", "approve", found["run_id"]).code == 0
    assert prompt_in(scratch) == HELPFUL
    (listed,) = carl("evolve", "list", "--json").json
    assert (listed["outcome"], listed["deployment"]["status"]) == ("deployed", "live")
    passed = ["created", *states(found)]
    assert set(passed) == set(MOVES) - {"failed"}
    assert all(after in MOVES[before] for before, after in pairwise(passed))
    assert carl("evolve", "rollback").code == 0
    assert prompt_in(scratch) == WEAK


@slow
def test_three_failed_verifications_end_the_attempt_and_each_is_told(carl, task, provider):
    def pasting(request):
        quoted = re.findall(r'Input: "(.*)"', asked(request))[0]
        return proposing(f"think {quoted}")[0]

    provider.script(pasting, *proposing("think " * 300, f"think {task.test[0]['prompt']}"))
    found = evolve(carl, "--patience", 1).json
    assert (found["outcome"], found["winner"], found["gate"]) == ("no_candidate", None, None)
    first, second, third = (each["fault"] for each in found["rounds"][0]["refused"])
    assert 'copies from an example ("sort this' in first and first in asked(provider.requests[1])
    assert "limit is 1009" in second and second in asked(provider.requests[2])
    assert third.startswith("It copies from an example. ")
    assert len(provider.requests) == 3
    assert carl("evolve", "approve", found["run_id"]).code != 0


@slow
def test_a_gain_that_only_the_searchs_rows_show_is_not_deployed(carl, task, provider, scratch):
    other = {"fruit": "animal", "animal": "colour", "colour": "fruit"}
    rows = [row | {"answer": other[row["answer"]]} for row in task.test]
    tiny.write_rows(scratch / "test.jsonl", rows)
    provider.script(*proposing(HELPFUL))
    found = evolve(carl).json
    assert found["candidates"][1]["score"] == 1
    assert (found["outcome"], found["gate"]["verdict"]) == ("not_better", "inconclusive")
    assert carl("evolve", "approve", found["run_id"]).code != 0
    assert prompt_in(scratch) == WEAK


@slow
def test_the_proposer_is_shown_successes_to_keep(carl, task, provider, scratch):
    rows = [row | {"answer": row["prompt"].split()[-1]} for row in task.train[:20]]
    tiny.write_rows(scratch / "train.jsonl", rows + task.train[20:])
    provider.script(*proposing(USELESS))
    evolve(carl, "--patience", 1)
    failures, successes = asked(provider.requests[0]).split("Successes to keep:")
    pairs = r'Reply: "(\w+)"\nFeedback: "The right answer: (\w+)'
    assert {said == right for said, right in re.findall(pairs, failures)} == {False}
    assert {said == right for said, right in re.findall(pairs, successes)} == {True}


@slow
def test_a_loss_is_searched_downward(carl, task, provider):
    task(eval={"scorer": "loss"})
    provider.script(*proposing(HELPFUL, USELESS))
    found = evolve(carl, "--patience", 1).json
    assert found["winner"] == HELPFUL and found["gate"]["verdict"] == "better"
    assert found["gate"]["candidate"] < found["gate"]["baseline"]


@slow
def test_retain_rows_that_get_worse_hold_it_back(carl, task, provider, scratch):
    rows = [row | {"answer": row["prompt"].split()[-1]} for row in tiny.sorting_rows(100)[70:]]
    tiny.write_rows(scratch / "retain.jsonl", rows)
    task(eval={"retain": "retain.jsonl"})
    provider.script(*proposing(HELPFUL))
    found = evolve(carl).json
    assert (found["gate"]["verdict"], found["gate"]["retain"]["verdict"]) == ("better", "worse")
    assert found["outcome"] == "not_better"


@slow
def test_the_calls_are_kept_to_and_the_verdict_is_paid_for_first(carl, task, provider):
    provider.otherwise = lambda request: proposing(f"sort {'one ' * len(provider.requests)}")[0]
    found = evolve(carl, "--max-calls", 150).json
    assert found["stopped_by"] == "calls" and 0 < found["spent"]["calls"] <= 150 - 2 * 30
    refused = evolve(carl, "--max-calls", 100)
    assert refused.code == 2 and "takes 125" in refused.error["message"]
    assert len(carl("evolve", "list", "--json").json) == 1


@slow
def test_the_dollars_are_kept_to(carl, task, provider):
    provider.otherwise = lambda request: proposing(f"sort {'one ' * len(provider.requests)}")[0]
    found = evolve(carl, "--max-usd", "0.02", "--patience", 100).json
    assert found["stopped_by"] == "dollars" and len(provider.requests) > 1
    assert 0 < Decimal(found["spent"]["usd"]) <= Decimal("0.02")


@slow
def test_a_providers_fault_fails_the_run_and_it_goes_on(carl, task, provider):
    provider.script(*proposing(USELESS), fail(400))
    failed = evolve(carl)
    assert failed.code == 1 and f"--resume {failed.json['run_id']}" in failed.error["hint"]
    assert carl("evolve", "show", "--json").json["state"] == "failed"
    assert "--seed can't change" in evolve(carl, "--resume", "last", "--seed", 1).error["message"]
    task(preprocessing={"system_prompt": "sort"})
    assert evolve(carl, "--resume", "last").error["code"] == "carl.evolve.changed"
    task()
    provider.script(*proposing(HELPFUL))
    assert evolve(carl, "--resume", "last").json["winner"] == HELPFUL
    assert len(provider.requests) == 3


@slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_it_ends_as_it_would_have(carl, task, provider, how):
    texts = [USELESS, WEAK, "sort this small one", HELPFUL]
    provider.script(*proposing(*texts))
    whole, requests = evolve(carl).json, [*provider.requests]
    provider.requests.clear()
    provider.script(*proposing(*texts[:2]), hang())
    with subprocess.Popen([COMMAND, "evolve", "run"], stderr=subprocess.DEVNULL) as process:
        assert provider.hanging.wait(120)
        assert evolve(carl, "--resume", "last").error["code"] == "carl.evolve.busy"
        process.send_signal(how)
    stopped = carl("evolve", "show", "--json").json
    status = "killed" if how == signal.SIGKILL else "interrupted"
    assert (stopped["status"], stopped["state"], stopped["round"]) == (status, "proposing", 2)
    provider.script(*proposing(*texts[2:]))
    resumed = evolve(carl, "--resume", "last").json
    for key in ("winner", "candidates", "frontier", "rounds", "state"):
        assert resumed[key] == whole[key]
    assert resumed["spent"]["calls"] == whole["spent"]["calls"]
    assert provider.requests == [*requests[:3], *requests[2:]]
    if how == signal.SIGKILL:
        # What the lost call might have cost stays booked.
        assert Decimal(resumed["spent"]["usd"]) > Decimal(whole["spent"]["usd"])


@slow
@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (say("<prompt></prompt>"), "empty"),
        (say("<prompt>think and", stop="max_tokens"), "cut off"),
        (say(f"<prompt>{WEAK} {{kind}}</prompt>"), "tried already"),
        (say("think"), "lost {kind}"),
        (say("think {kind} {more}"), "fill in {more}"),
        (say("think {kind} \N{RIGHT-TO-LEFT OVERRIDE}"), "U+202E"),
        (say("think {kind} <end> <user>"), "control tokens"),
        (say("think {kind} sk-ant-api03-" + "a1B2" * 12), "a key"),
        (say("think {kind}" + " :" * 500), "overflows"),
    ],
)
def test_the_changed_text_is_what_is_verified(carl, task, provider, reply, fault):
    task(preprocessing={"system_prompt": f"{WEAK} {{kind}}"})
    provider.otherwise = reply
    found = evolve(carl, "--patience", 1).json
    assert fault in found["rounds"][0]["refused"][0]["fault"]
    assert found["outcome"] == "no_candidate"


@slow
def test_a_prompt_that_breaks_the_scorer_fails_its_trial_run(carl, task, provider, scratch):
    (scratch / "score.py").write_text(
        "def score(completions, **rest):\n"
        "    return [1 / 0 if it in ('fruit', 'animal', 'colour') else 0 for it in completions]\n"
    )
    for name in ("train", "test"):
        rows = [row | {"answer": "red"} for row in getattr(task, name)]
        tiny.write_rows(scratch / f"{name}.jsonl", rows)
    task(eval={"scorer": "score.py:score"})
    provider.otherwise = proposing(HELPFUL)[0]
    found = evolve(carl, "--patience", 1).json
    assert "ZeroDivisionError" in found["rounds"][0]["refused"][0]["fault"]


@slow
def test_bad_input_is_refused_before_anything_is_kept(carl, task, provider, scratch):
    for flags, words in [
        (["--config", "carl.yaml", "--target", "role"], "each name a prompt"),
        (["--no-suite"], "for the agent's prompts"),
        (["--proposer", "gpt"], "names no provider"),
        (["--batch", 0], "can't be 0"),
        (["--max-usd", "lots"], "--max-usd"),
        (["--resume", "abc"], "no evolution"),
    ]:
        refused = evolve(carl, *flags)
        assert refused.code == 2 and words in refused.error["message"], flags
    tiny.write_rows(scratch / "test.jsonl", task.test[:9])
    assert "9 to test on" in evolve(carl).error["message"]
    system = [{"role": "system", "content": WEAK}]
    chats = [
        {"messages": [*system, {"role": "user", "content": it["prompt"]}], "answer": it["answer"]}
        for it in task.train
    ]
    tiny.write_rows(scratch / "train.jsonl", chats)
    assert evolve(carl).error["code"] == "carl.evolve.no_prompt"
    assert not provider.requests and not [*(scratch.parent / "state").glob("evolutions/*")]


@slow
def test_with_a_real_model_only_the_helpful_change_is_deployed(carl, provider, scratch):
    weak = "Which queue does this support ticket belong to?"
    helpful = (
        "Label the topic of the user's text. Options: billing (money), shipping (parcels), "
        "technical (software bugs), account (login). Output only the label."
    )
    carl("demo", "--copy-to", ".")
    config = {
        "model": {"base": "ibm-granite/granite-4.0-350m"},
        "data": {"train": "tickets.csv", "eval": "held-out.csv"},
        "preprocessing": {"system_prompt": weak},
        "eval": {"scorer": "exact", "max_new_tokens": 4},
    }
    config["data"]["columns"] = {"prompt": "message", "answer": "queue"}
    (scratch / "carl.yaml").write_text(json.dumps(config))

    def memorising(request):
        cases = re.findall(r'Input: "(.*)"\n.*\nFeedback: "The right answer: (\w+)', asked(request))
        return proposing("\n".join([helpful, *(f"{it} -> {queue}" for it, queue in cases)]))[0]

    def attempt(reply):
        provider.otherwise = reply
        found = evolve(carl, "--patience", 1, "--dev-rows", 24).json
        return found, carl("evolve", "approve", found["run_id"]).code == 0

    useless, deployed = attempt(proposing(f"{weak} Be kind, and think step by step.")[0])
    assert (useless["rounds"][0]["result"], deployed) == ("no_gain", False)
    memorised, deployed = attempt(memorising)
    assert (memorised["rounds"][0]["result"], deployed) == ("unverified", False)
    assert "copies from an example" in memorised["rounds"][0]["refused"][0]["fault"]
    assert prompt_in(scratch) == weak
    found, deployed = attempt(proposing(helpful)[0])
    print(carl("evolve", "show").out)
    assert deployed and prompt_in(scratch) == helpful
    assert found["gate"]["n"] == 100 and found["gate"]["low"] > 0.3
    assert carl("ledger", "verify", "--json").json["ok"]


@slow
def test_rounds_with_no_failure_cost_no_patience(carl, task, provider, scratch):
    """Only one training row is wrong, and a round looks at two."""
    rows = [row | {"answer": row["prompt"].split()[-1]} for row in task.train]
    tiny.write_rows(scratch / "dev.jsonl", tiny.sorting_rows(90)[70:])
    task(data={"dev": "dev.jsonl"})
    provider.script(*proposing(USELESS))
    for kept, ending, proposals in [
        (rows, "no_failures", 0),
        ([*rows[1:], task.train[0]], "patience", 1),
    ]:
        tiny.write_rows(scratch / "train.jsonl", kept)
        found = evolve(carl, "--patience", 1, "--batch", 2).json
        assert (found["stopped_by"], len(provider.requests)) == (ending, proposals)
        assert found["round"] > 1


@slow
def test_dollars_that_went_on_refused_proposals_did_pay_for_some(carl, task, provider):
    provider.otherwise = proposing(WEAK)[0]
    found = evolve(carl, "--max-usd", "0.02", "--patience", 100).json
    assert (found["stopped_by"], found["outcome"]) == ("dollars", "no_candidate")
    assert found["rounds"][0]["refused"]
