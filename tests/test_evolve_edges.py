"""`carl evolve run` with other configs, at the ends of its budget, and with damaged files."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.record import Evolution
from carl.llm import choosing
from carl.llm.types import Message, Request
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests import tiny
from tests.evolving import HELPFUL, USELESS, WEAK, prompt_in, proposing
from tests.evolving import promptable_model as promptable_model
from tests.evolving import task as task
from tests.judged import fair, fenced
from tests.provider_server import fail, say

slow = pytest.mark.slow


def evolve(carl, *flags):
    return carl("evolve", "run", "--json", "--patience=1", *flags)


def resume(carl, *flags):
    return carl("evolve", "run", "--json", "--resume=last", *flags)


def test_a_reply_that_the_cap_cut_off_is_not_handed_on_to_be_scored(provider, tmp_path):
    provider.otherwise = say("word " * 3000)
    context, purse = Context(), Purse(tmp_path, Decimal("0.02"))
    payer = purse.connect(context, choosing.require(context, None, None))
    asking = (Message("user", "Go on."),)
    assert payer.complete(Request("", asking, (), 70), "replay").stop == "length"
    with pytest.raises(CarlError) as raised:
        payer.complete(Request("", asking, (), 4096), "replay")
    assert raised.value.code == OUT_OF_MONEY and len(provider.requests) == 2
    assert Decimal("0.015") < purse.spent <= purse.most


@slow
def test_dollars_that_pay_for_no_proposal_give_no_verdict(carl, task, provider):
    provider.script(*proposing(HELPFUL))
    error = evolve(carl, "--max-usd=0.0001").error
    assert "pays for no proposal" in error["message"] and "--max-usd" in error["hint"]
    assert resume(carl, "--max-usd=1").json["winner"] == HELPFUL


@slow
@pytest.mark.parametrize("name", ["calls.jsonl", "charges.jsonl", "events.jsonl"])
def test_a_damaged_file_is_named_and_a_torn_line_is_dropped(carl, task, provider, name):
    provider.script(*proposing(USELESS), fail(400), *proposing(HELPFUL))
    carl("evolve", "run")
    file = Path(carl("evolve", "show", "--json").json["run_dir"], name)
    whole = file.read_bytes()
    for damage in [b"\0\0\n", b"7\n", b'{"a": {"outcome": {}}}\n'][: 2 + (name != "events.jsonl")]:
        file.write_bytes(damage + whole)
        error = resume(carl).error
        assert error["code"] == "carl.evolve.damaged" and name in error["message"]
    file.write_bytes(whole + b'{"dollars": "0.')
    assert resume(carl).json["winner"] == HELPFUL


@slow
def test_fewer_of_the_same_test_rows_are_counted_as_the_same(carl, task, provider):
    task(training={"steps": 1})
    carl("train")
    provider.otherwise = proposing(HELPFUL)[0]
    gates = [evolve(carl, "--test-rows", rows).json["gate"] for rows in (30, 20)]
    assert [(it["n"], it["test_set_uses"]) for it in gates] == [(30, 2), (20, 3)]
    trained = evolve(carl, "--model=last").json
    assert trained["described"]["model"]["run"] and trained["winner"] == HELPFUL


@slow
def test_retain_rows_are_no_test_rows(carl, task, provider, scratch):
    tiny.write_rows(scratch / "retain.jsonl", tiny.sorting_rows(100)[70:])
    task(eval={"retain": "retain.jsonl"})
    provider.script(*proposing(HELPFUL))
    found = evolve(carl).json
    assert found["examples"]["test"] == 30 and found["state"] == "awaiting_approval"
    for name in ("test", "retain"):
        files = [Path(found["run_dir"], f"{name}_{it}.jsonl") for it in ("current", "winner")]
        assert carl("eval", "compare", *files, "--json").json["n"] == 30
    tiny.write_rows(scratch / "test.jsonl", task.test[:9])
    assert "9 to test on" in evolve(carl).error["message"]


@slow
def test_a_dry_run_says_which_rows_are_left_out(carl, task, provider, scratch):
    system = [{"role": "system", "content": WEAK}]
    rows = [
        {"prompt": [*system * (at < 3), {"role": "user", "content": it["prompt"]}]}
        | {"answer": it["answer"]}
        for at, it in enumerate(task.test)
    ]
    tiny.write_rows(scratch / "test.jsonl", rows)
    done = carl("evolve", "run", "--dry-run")
    assert "27 to test on" in done.out and "a system message of its own" in done.err
    assert ", scored by exact" in " ".join(done.out.split())


@slow
def test_replies_that_were_cut_off_are_warned_of(carl, task, provider):
    task(eval={"scorer": "contains", "max_new_tokens": 1})
    provider.script(*proposing(HELPFUL))
    (warning,) = evolve(carl).json["warnings"]
    assert "replies with the current prompt" in warning["message"]


@slow
def test_no_step_keeps_a_prompt(carl, task, provider, scratch):
    provider.script(*proposing(HELPFUL))
    assert evolve(carl).json["winner"] == HELPFUL
    carl("evolve", "show")
    steps = carl("trace", "show", "--json").out + carl("ledger", "show", "--json").out
    assert "evolve.run" in steps and HELPFUL not in steps


@slow
def test_a_config_with_no_prompt_gets_one(carl, task, provider, scratch):
    task(preprocessing={"system_prompt": None})
    provider.script(*proposing(HELPFUL))
    assert evolve(carl).json["diff"].endswith(f"@@\n+{HELPFUL}")
    assert carl("evolve", "approve", "last").code == 0 and prompt_in(scratch) == HELPFUL
    assert carl("evolve", "rollback").code == 0 and prompt_in(scratch) is None


@slow
def test_pairs_are_scored_by_preference(carl, task, provider, scratch):
    for name in ("train", "test"):
        pairs = [
            {"prompt": it["prompt"], "chosen": it["answer"], "rejected": it["prompt"].split()[-1]}
            for it in getattr(task, name)
        ]
        tiny.write_rows(scratch / f"{name}.jsonl", pairs)
    task(training={"method": "dpo"}, eval={"scorer": "preference"})
    provider.otherwise = proposing(HELPFUL)[0]
    found = evolve(carl).json
    assert (found["gate"]["scorer"], found["state"]) == ("preference", "awaiting_approval")
    assert "fruit" in json.dumps(provider.requests[0]).split("Failures")[1]


@slow
def test_judges_are_paid_from_the_same_dollars(carl, task, provider):
    def either(body):
        return fair(body) if fenced(body) else proposing(HELPFUL)[0]

    task(eval={"scorer": "judge", "judge": {"models": ["anthropic:claude-haiku-4-5"]}})
    provider.otherwise = either
    error = evolve(carl, "--max-usd=0.03").error
    assert error["code"] == OUT_OF_MONEY
    assert 0 < Decimal(carl("evolve", "show", "--json").json["spent"]["usd"]) <= Decimal("0.03")
    assert resume(carl, "--max-usd=2").json["state"] == "awaiting_approval"


@slow
def test_an_agent_that_may_not_read_the_config_is_not_shown_its_prompt(carl, task, provider, agent):
    provider.script(*proposing(HELPFUL))
    evolve(carl)
    bot = agent()
    assert bot.call("evolve.show")["current"] == WEAK
    rule = (
        'forbid (principal is Agent, action, resource) when { resource.relative == "carl.yaml" };'
    )
    Path("policy.cedar").write_text(f"{carl('ledger', 'policy', 'show').out}\n{rule}")
    assert carl("ledger", "policy", "set", "policy.cedar").code == 0
    with pytest.raises(CarlError) as refused:
        bot.call("evolve.show")
    assert refused.value.code == "carl.policy.denied"
    assert WEAK not in json.dumps(bot.call("evolve.list"))


@slow
def test_an_environment_scores_the_prompt(carl, task, provider, scratch):
    (scratch / "game.py").write_text(
        "class Game:\n"
        "    def reset(self, answer):\n"
        "        self.answer = answer\n"
        "    def step(self, reply):\n"
        "        self.won = reply == self.answer\n"
        "    def score(self):\n"
        "        return self.won\n"
    )
    task(eval={"scorer": "game.py:Game"})
    provider.script(*proposing(HELPFUL))
    gate = evolve(carl).json["gate"]
    assert (gate["baseline"], gate["candidate"], gate["passed"]) == (0, 1, True)


@pytest.mark.slow
def test_a_one_on_a_scale_of_five_is_not_perfect(carl, task, provider, scratch):
    (scratch / "stars.py").write_text(
        "def stars(completion, answer):\n    return 5 if completion == answer else 1\n"
    )
    task(eval={"scorer": "stars.py:stars"})
    provider.script(*proposing(HELPFUL, "sort one"))
    found = carl("evolve", "run", "--json", "--patience", 1).json
    assert (found["gate"]["baseline"], found["gate"]["candidate"]) == (1, 5)


@pytest.mark.slow
def test_stopped_at_any_state_it_ends_the_same(carl, task, provider, monkeypatch):
    def by_round(request):
        told = request["messages"][0]["content"]
        return proposing(HELPFUL if "refused" in str(told) else "")[0]

    provider.otherwise, move, moves = by_round, Evolution.move, []

    def counted(self, state, **fields):
        moves.append(state)
        if len(moves) == stop_at:
            raise KeyboardInterrupt
        move(self, state, **fields)

    monkeypatch.setattr(Evolution, "move", counted)
    stop_at = 0
    whole, states = carl("evolve", "run", "--json").json, [*moves]
    assert len({*states}) == 8
    for stop_at in range(1, len(states) + 1):
        moves.clear()
        assert carl("evolve", "run", "--json").code == 130
        resumed = carl("evolve", "run", "--json", "--resume", "last").json
        for key in ("state", "winner", "candidates", "rounds"):
            assert resumed[key] == whole[key], states[stop_at - 1]
        assert resumed["spent"]["calls"] == whole["spent"]["calls"]
