"""`carl hypothesize`, and `carl infer --propose-hypothesis`."""

import json
import shlex
from pathlib import Path

import pytest

import carl as api
from carl.agent.hypotheses import judging
from carl.train.config import dump_config, load_config
from carl.train.proposals import advice
from carl_core.errors import CarlError, Refused
from tests import tiny
from tests.provider_server import call, say

RANK = ("--set", "model.lora.rank=4", "--predict", "gain=0.03")
GOOD = {"statement": "Wider", "set": ["model.lora.rank=8"], "predict": "gain=0.05", "reason": "Why"}


@pytest.fixture
def small(scratch):
    """It names a model, which nothing here loads."""
    tiny.write_rows(scratch / "train.jsonl", tiny.sorting_rows(60))
    (scratch / "carl.yaml").write_text("model: {base: some/model}\ndata: {train: train.jsonl}\n")
    return scratch


def changed(result):
    return {each["key"].rpartition(".")[2]: each["to"] for each in result["changes"]}


@pytest.mark.parametrize(
    ("statement", "changes", "prediction"),
    [
        ("rank 32 will raise accuracy to 90%", {"rank": 32, "alpha": 64}, ("score", 0.9)),
        ("Halving the learning rate gains 3 points.", {"learning_rate": 5e-4}, ("gain", 0.03)),
        ("lr=3e-4 and 3 epochs reach 85% accuracy", {"learning_rate": 3e-4, "epochs": 3}, None),
        ("Training twice as long will help", {"epochs": 2}, ("gain", 0)),
        (
            "raising batch size from 8 to 16 improves accuracy by 2.5 points",
            {"batch_size": 16},
            None,
        ),
        ("With 40 steps, accuracy will reach 0.7", {"steps": 40, "epochs": None}, ("score", 0.7)),
    ],
)
def test_plain_statements_need_no_model(small, statement, changes, prediction):
    made = api.call("hypothesize", statement=statement)
    claim = load_config(Path(made["config"]), [], small).hypothesis
    assert changed(made) == changes
    assert (claim.statement, claim.predicted_by) == (statement, "person")
    assert prediction in (None, (claim.metric, claim.predicted))


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["a wiser model will do better"], "unclear"),
        (["rank 32"], "unclear"),
        (["rank 32 gets under 90%"], "unclear"),
        (["it gains 3 points over the base model", *RANK[:2]], "unclear"),
        (["rank 32 won't raise accuracy to 90%"], "unclear"),
        (["rank 32 will lower accuracy to 70%"], "unclear"),
        (["rank 32 and cleaner data gains 3 points"], "unclear"),
        (["1,000 steps gains 3 points"], "unclear"),
        (["rank 32 will raise accuracy to 90"], "bad_prediction"),
        (["rank 32 will cut the loss to 0.5"], "bad_prediction"),
        (["rank 16 gains 3 points"], "no_change"),
        (["learning rate 1e-3 gains 3 points"], "no_change"),
        (["temperature 0.7 gains 3 points"], "no_change"),
        (["easier", *RANK, "--set", "eval.scorer=contains"], "changes_eval"),
        (["easier", *RANK, "--set", "data.eval_fraction=0.5"], "changes_eval"),
        (["sure", *RANK, "--predict", "nan"], "bad_prediction"),
        (["over it", *RANK, "--output", "carl.yaml"], "exists"),
    ],
)
def test_what_is_unclear_or_unfair_writes_nothing(carl, small, words, code):
    refused = carl("hypothesize", *words, "--json")
    assert (refused.code, refused.error["code"]) == (2, f"carl.hypothesis.{code}")
    assert sorted(each.name for each in small.iterdir()) == ["carl.yaml", "train.jsonl"]


def test_paths_hold_wherever_the_file_is_and_no_file_is_replaced(carl, small, monkeypatch):
    (small / "deep").mkdir()
    monkeypatch.chdir(small / "deep")
    flags = (*RANK, "--set", "training.method=grpo", "--set", "training.rewards=mine.py:score")
    for output in ([], ["--output", "../here.yaml"], ["--output", "../../far/away/it.yaml"]):
        file = Path(carl("hypothesize", "no: null", *flags, *output, "--json").json["config"])
        config = load_config(file, [], Path("/"))
        assert (
            config.data.train == str(small / "train.jsonl") and str(small) not in file.read_text()
        )
        assert config.training.rewards == [f"{small}/deep/mine.py:score"]
    names = [carl("hypothesize", "no: null", *RANK, "--json").json["config"] for _ in range(2)]
    assert names == [str(small / "hypotheses" / "no-null-2.yaml")] * 2
    assert "hypothesis" not in dump_config(load_config(small / "carl.yaml", [], small))


@pytest.mark.slow
def test_a_models_bad_proposals_go_back_to_it(carl, small, provider):
    def proposing(*changes):
        return call("propose", GOOD | {"set": changes})

    bad = ["training.rewards=evil.py:f", "data.train=../rows.jsonl", "eval.gate=none"]
    provider.script(*map(proposing, bad))
    failed = carl("hypothesize", "something clever", "--json").json
    assert (failed["error"]["code"], failed["cost"]["calls"]) == ("carl.llm.bad_proposal", 3)
    told = json.dumps(provider.requests[-1])
    assert "Python reward" in told and "inside the project" in told
    assert "`eval`" in failed["error"]["message"] and not (small / "hypotheses").exists()

    provider.script(proposing("model.rank=8"), say(f"Here: ```json\n{json.dumps(GOOD)}\n```"))
    made = carl("hypothesize", "something clever", "--json").json
    claim = made["hypothesis"]
    assert (claim["predicted"], claim["predicted_by"], changed(made)["rank"]) == (0.05, "model", 8)
    assert float(made["cost"]["by_kind"]["hypothesis"]["cost_usd"]) > 0

    provider.script(call("propose", GOOD))
    claim = api.call("hypothesize", statement="a wider adapter gains 9 points")["hypothesis"]
    assert (claim["predicted"], claim["predicted_by"]) == (0.09, "person")
    assert carl("hypothesize", "clever", "--max-budget-usd", "0.0001").code == 3
    assert carl("hypothesize", "mine", *RANK).code == 0 and len(provider.requests) == 6


def test_what_carl_can_read_is_not_left_to_a_model(carl, small, provider):
    made = carl("hypothesize", "rank 32 will raise accuracy to 90%", "--json").json
    assert (changed(made)["rank"], made["cost"]["calls"], provider.requests) == (32, 0, [])
    provider.script(call("propose", GOOD))
    made = carl("hypothesize", "rank 4", "--json").json
    assert (changed(made)["rank"], made["hypothesis"]["predicted_by"]) == (4, "model")


def test_an_agent_calls_no_model_and_stays_in_the_project(small, agent, provider):
    bot, idea = agent(), {"settings": ["model.lora.rank=4"], "predict": "score=80%"}
    assert (
        bot.call("hypothesize", statement="Less", **idea)["hypothesis"]["predicted_by"] == "agent"
    )
    with pytest.raises(CarlError, match="can't tell"):
        bot.call("hypothesize", statement="something clever")
    for way_out in ({"output": "../it.yaml"}, {"settings": ["data.train=../rows.jsonl"]}):
        with pytest.raises(Refused):
            bot.call("hypothesize", statement="Less", **idea | way_out)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("predicted", "sign", "n", "outcome"),
    [
        (0.7, 1, 50, "held"),
        (0.82, 1, 50, "undecided"),
        (0.88, 1, 50, "undecided"),
        (0.95, 1, 50, "refuted"),
        (0.95, -1, 50, "held"),
        (0.7, -1, 50, "refuted"),
        (0.7, 1, 5, "undecided"),
    ],
)
def test_the_interval_decides(predicted, sign, n, outcome):
    measured = {"value": 0.85, "low": 0.8, "high": 0.9, "n": n}
    assert judging._outcome(measured, predicted, sign)[0] == outcome


@pytest.mark.slow
def test_from_a_run_to_a_proposal_to_its_outcome(carl, project, agent, request):
    project(data={"eval": "test.jsonl"}, training={"steps": 20, "learning_rate": 1e-6})
    made = carl("hypothesize", "lr 1e-2 gains 5 points", "--json").json
    tested = carl(*shlex.split(made["command"])[1:], "--json").json
    alone = carl("hypothesize", "--check", "last", "--json").json
    assert alone["outcome"] == "undecided" and "learning_rate=1e-06" in alone["why"]

    control = carl("train", "--json").json
    assert "hypothesis" not in Path(control["run_dir"], "config.yaml").read_text()
    assert carl("hypothesize", "--check", "last").code == 2
    carl("train", "--set", "training.steps=1")
    judged = carl("hypothesize", "--check", tested["run_id"], "--json").json
    paired = carl("eval", "compare", control["run_id"], tested["run_id"], "--json").json
    assert (judged["outcome"], judged["against"]) == ("held", control["run_id"])
    assert judged["measured"]["low"] == paired["low"] > 0.05
    assert "held. " in carl("infer", "--propose-hypothesis", tested["run_id"]).out

    proposed = agent().call("infer", model=control["run_id"], propose_hypothesis=True)
    assert changed(proposed) == {"learning_rate": 3e-6}
    assert "hardly moved" in proposed["hypothesis"]["reason"]
    assert proposed["hypothesis"]["predicted_by"] == "rules"
    assert carl(*shlex.split(proposed["command"])[1:]).code == 0
    following = carl("infer", control["run_id"], "--propose-hypothesis", "--json").json
    assert changed(following) == {"steps": 40}

    provider = request.getfixturevalue("provider")
    provider.script(call("propose", GOOD))
    assert "Wider" in carl("infer", "--propose-hypothesis").out
    sent = json.dumps(provider.requests)
    assert "stop_rate" in sent and "sort this" not in sent
    assert not any(f'\\"{answer}\\"' in sent for answer in tiny.KINDS)

    propose = ("infer", control["run_id"], "--propose-hypothesis", "--json")
    assert carl(*propose, "--max-budget-usd", "0.0001").error["code"] == "carl.budget.cap_exceeded"
    assert carl(*propose, "--provider", "olama").error["code"] == "carl.llm.unknown_provider"
    provider.otherwise = say("Train it more, I suppose.")
    done = carl(*propose)
    assert (changed(done.json), done.json["cost"]["calls"]) == ({"steps": 40}, 3)
    assert done.json["hypothesis"]["predicted_by"] == "rules" and "no usable answer" in done.err


HELD_OUT = {"scorer": "exact", "baseline": 0.4, "candidate": 0.6, "gain": 0.2, "margin": 0.02}
HELD_OUT |= {"verdict": "better", "stop_rate": 1, "collapsed": False}
DEV = [{"step": step, "score": score} for step, score in enumerate([0.4, 0.8, 0.6])]


@pytest.mark.parametrize(
    ("means", "facts", "first"),
    [
        ([2, 1.5, 1], {}, "training.steps=20"),
        ([2, 1, 1], {}, "model.lora.rank=32"),
        ([2, 2, 2], {}, "training.learning_rate=0.003"),
        ([2, 3, 4], {}, "training.learning_rate=0.00025"),
        ([2, 0.1, 0.01], {}, "model.lora.dropout=0.1"),
        ([2], {}, "training.seed=1"),
        (
            [2],
            {"held_out": None, "warnings": ["carl.train.diverged"]},
            "training.learning_rate=0.00025",
        ),
        ([2, 1.5, 1], {"dev_scores": DEV}, "training.keep_best=true"),
        (
            [2, 1.5, 1],
            {"held_out": HELD_OUT | {"verdict": "worse"}},
            "training.learning_rate=0.00025",
        ),
        ([2, 1.5, 1], {"held_out": HELD_OUT | {"candidate": 1}}, "training.steps=5"),
        ([2], {"held_out": HELD_OUT | {"stop_rate": 0.1}}, "training.steps=20"),
    ],
)
def test_the_rules_follow_the_facts(means, facts, first):
    keys = {"model.lora.rank": 16, "training.steps": 10, "training.learning_rate": 1e-3}
    keys |= {"training.method": "sft", "training.seed": 0, "model.lora.dropout": 0}
    curves = [{"method": "sft", "steps": 10, "measure": "loss", "means": means}]
    usual = {"held_out": HELD_OUT, "warnings": [], "dev_scores": [], "curves": curves}
    assert next(advice.ideas(usual | facts, keys)).assignments[0] == first


def test_infer_still_needs_a_model_and_a_prompt(carl):
    assert [carl("infer", *words).code for words in ([], ["last"])] == [2, 2]
    assert "--propose-hypothesis" in carl("infer", "last", "Hi", "--provider", "openai").err
    assert carl("infer", "--propose-hypothesis", "--json").error["code"] == "carl.run.not_found"
