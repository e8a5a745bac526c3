"""The eml head, `carl resonant`, and the eml reward."""

import json
import math
import random
import struct
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from carl.runtime.keys import key_file, signing_key
from carl.train.coherence_reward import CoherenceReward, RampState
from carl.train.resonants import store
from carl.train.rewards import advantages
from carl.train.schema import Coherence
from carl_core import eml
from carl_core.coherence import Trace
from carl_core.eml import Constant, Head, Input, Node
from carl_core.errors import CarlError, InputError
from tests import tiny
from tests.sweeping import Sweeping
from tests.test_train import GRPO, UNGATED, reward, same_weights

CLOUD = Input("cloud")
LIKES_CLOUD = Head(Node(CLOUD, Constant(math.e)))
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)


def trees(levels):
    leaves = st.builds(Constant, NUMBERS) | st.builds(Input, st.sampled_from(eml.INPUTS))
    return leaves | st.builds(Node, trees(levels - 1), trees(levels - 1)) if levels else leaves


def deep(levels):
    return Node(deep(levels - 1), Constant(2)) if levels else CLOUD


def saved(head, **labels):
    return store.save(head, {"sources": []}, pytest.fail, **labels)


def completions(name, rewarded, groups=60, seed=0):
    """`rewarded` is given a completion's three parts, and some noise."""
    draw, rows = random.Random(seed), []
    for group in range(groups):
        for _ in range(4):
            parts = {part: round(draw.random(), 4) for part in eml.INPUTS}
            given = parts | {"noise": draw.random()}
            rows.append({"group": group, "reward": rewarded(given)} | parts)
    return tiny.write_rows(Path(name), rows)


def verdicts(found):
    return {key: each["verdict"] for key, each in found.items() if isinstance(each, dict)}


def test_eml_by_hand():
    assert eml.eml(1, math.e) == pytest.approx(math.e - 1)
    assert eml.eml(1e9, 1) == math.exp(20) and eml.eml(-1e9, 1) == math.exp(-20)
    assert eml.eml(0, -5) == pytest.approx(1 + 12 * math.log(10))
    tree = Node(Input("multiscale"), Node(Input("discontinuity"), CLOUD))
    assert eml.evaluate(tree, (0.2, 0.5, 0.9)) == pytest.approx(
        math.exp(0.2) - math.log(math.exp(0.9) - math.log(0.5))
    )


@given(trees(4))
def test_any_tree_survives_its_encoding_and_gives_a_share(tree):
    assert eml.decode(eml.encode(Head(tree))) == Head(tree)
    assert 0 <= Head(tree).share((0, 1, 0.5)) <= 1


def test_a_head_has_one_encoding():
    zero, one = (struct.pack(">d", value) for value in (0, 1))
    opening = b"eml\x01" + zero + one
    assert eml.encode(Head(Node(CLOUD, Constant(1)))) == opening + b"eck" + one
    assert eml.digest(Head(Constant(-0.0), -0.0)) == eml.digest(Head(Constant(0)))
    assert eml.digest(Head(Node(CLOUD, Constant(1)))) != eml.digest(Head(Node(Constant(1), CLOUD)))
    odd = [b"k" + struct.pack(">d", value) for value in (-0.0, math.nan, math.inf)]
    for body in (*odd, b"cc", b"ec", b"k\0", b"x", b"", b"e" * 5 + b"c" * 6, b"e" * 99999):
        with pytest.raises(InputError):
            eml.decode(opening + body)
    with pytest.raises(InputError, match="rewards run"):
        eml.decode(b"eml\x01" + one + one + b"c")


def test_a_fit_finds_a_signal_that_the_composite_has_backwards(carl):
    def rewarded(it):
        return 100 * (1 - it["discontinuity"]) + 10 * it["noise"]

    fitted = carl("resonant", "fit", completions("a.jsonl", rewarded), "--depth", "2", "--json")
    held = fitted.json["provenance"]["held_out"]
    assert {*verdicts(held).values()} == {"better"} and fitted.json["depth"] <= 2
    assert held["groups"] + fitted.json["provenance"]["fitted_groups"] == 60
    at = carl("resonant", "eval", "last", "--at", "0.5,0.5,0.2", "--json").json["point"]
    assert at["reward"] == pytest.approx(85, abs=6)

    same = carl("resonant", "eval", "last", "a.jsonl", "--json").json["evaluation"]
    assert {key: same[key] for key in held} == held and same["left_out"] == 60 - held["groups"]
    other = completions("b.jsonl", lambda it: 100 * it["discontinuity"], seed=1)
    turned = carl("resonant", "eval", "last", other, "--json").json["evaluation"]
    assert {*verdicts(turned).values()} == {"worse"} and turned["groups"] == 60
    assert "It does not predict reward" in carl("resonant", "eval", "last", other).out


def test_noise_is_not_called_a_signal(carl):
    said = carl("resonant", "fit", completions("a.jsonl", lambda it: it["noise"]), "--depth", "2")
    held = carl("resonant", "list", "--json").json[0]["provenance"]["held_out"]
    assert "better" not in verdicts(held).values()
    assert "not shown to predict reward better than the mean" in said.out


def test_predicting_a_groups_level_is_not_ranking_within_it(carl):
    draw = random.Random(0)
    groups = [
        [
            {"reward": level + draw.random() / 50, "multiscale": 1, "discontinuity": 0.5}
            | {"cloud": 0.9 * level + draw.random() / 50}
            for _ in range(4)
        ]
        + [{"reward": None, "multiscale": 1, "cloud": 1, "discontinuity": 1}]
        for level in (draw.random() for _ in range(60))
    ]
    tiny.write_rows(Path("a.jsonl"), [{"step": 1, "groups": groups}])
    made = carl("resonant", "fit", "a.jsonl", "--depth", "2", "--json").json["provenance"]
    found = verdicts(made["held_out"])
    assert (found["against_mean"], found["ranking_against_chance"]) == ("better", "inconclusive")
    assert made["sources"][0]["unrewarded"] == 60


def test_the_same_fit_is_one_resonant_and_held_out_rewards_dont_shape_it(carl):
    from carl.train.resonants.groups import Sample, is_held_out

    file = completions("a.jsonl", lambda it: it["cloud"] + it["noise"] / 9, groups=30)
    first = carl("resonant", "fit", file, "--depth", "2", "--name", "one", "--json").json
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    held = [
        rows[at : at + 4]
        for at in range(0, len(rows), 4)
        if is_held_out(
            [Sample(it["reward"], tuple(map(it.get, eml.INPUTS))) for it in rows[at : at + 4]]
        )
    ]
    tiny.write_rows(file, [row for row in rows if row not in held[0] + held[1]])
    again = carl("resonant", "fit", file, "--depth", "2", "--tag", "run:ab", "--json").json
    assert (again["id"], again["names"], again["tags"]) == (first["id"], ["one"], ["run:ab"])
    assert len(carl("resonant", "list", "--tag", "run:ab", "--json").json) == 1
    assert carl("resonant", "list", "--tag", "other", "--json").json == []


ROW = {"reward": 1, "multiscale": 0.9, "cloud": 0.8, "discontinuity": 0.5}


@pytest.mark.parametrize(
    ("rows", "code", "says"),
    [
        ([ROW | {"cloud": n / 40} for n in range(40)], "carl.resonant.no_spread", "reward 1"),
        ([ROW] * 3, "carl.resonant.too_few_groups", "needs 10"),
        ([ROW, ROW | {"cloud": 7}], "carl.data.unreadable", "line 2: cloud is '7'"),
        ([ROW | {"reward": "1,5"}], "carl.data.unreadable", "reward is '1,5'"),
        ([{"reward": 1, "cloud": 1}], "carl.data.unreadable", "no multiscale or discontinuity"),
        ([{"id": "a", "score": 1, "status": "scored"}], "carl.resonant.test_rows", "held-out"),
    ],
)
def test_rows_that_cant_be_fitted(carl, rows, code, says):
    done = carl("resonant", "fit", tiny.write_rows(Path("a.jsonl"), rows), "--json")
    assert (done.code, done.error["code"]) == (2, code) and says in done.error["message"]


def test_references_and_composition(carl):
    three, four = saved(Head(deep(3), 0, 5), name="three"), saved(Head(deep(4)), name="four")
    cloud = saved(LIKES_CLOUD)
    assert [store.find(it).id for it in ("three", four.id[:9], "last")] == [
        *(three.id, four.id, cloud.id)
    ]
    assert "Did you mean 'three'" in carl("resonant", "eval", "thre").err
    with pytest.raises(InputError, match="already called 'four'"):
        saved(LIKES_CLOUD, name="four")

    joined = carl("resonant", "compose", "three", "last", "--json").json
    assert (joined["depth"], joined["provenance"]["parents"]) == (4, [three.id, cloud.id])
    value = carl("resonant", "eval", joined["id"], "--at", "0,0.1,0", "--json").json["point"]
    parts = (eml.evaluate(each.head.tree, (0, 0.1, 0)) for each in (three, cloud))
    assert (value["value"], value["reward"]) == (eml.eml(*parts), 5)
    refused = carl("resonant", "compose", "three", "four", "--json")
    assert (refused.code, refused.error["code"]) == (2, "carl.resonant.too_deep")
    assert len(carl("resonant", "list").out.splitlines()) == 1 + 4


def test_a_shapes_constants_are_fitted_again(carl):
    saved(Head(Node(Node(CLOUD, Constant(1)), Constant(1))), name="rough")
    file = completions("a.jsonl", lambda it: it["cloud"] ** 2)
    made = carl("resonant", "fit", file, "--shape", "rough", "--json").json
    assert made["formula"].startswith("eml(eml(cloud, ")
    assert made["provenance"]["held_out"]["against_mean"]["candidate"] < 0.005


def rewritten(change):
    def tamper(file):
        file.write_text(json.dumps(change(json.loads(file.read_text())), sort_keys=True, indent=2))
        file.write_text(file.read_text() + "\n")

    return tamper


def without_the_domain(record):
    body = {key: value for key, value in record.items() if key != "signature"}
    text = json.dumps(body, sort_keys=True, indent=2) + "\n"
    return body | {"signature": signing_key("ledger").sign(text.encode()).hex()}


@pytest.mark.parametrize(
    "tamper",
    [
        rewritten(lambda it: it | {"encoding": eml.encode(Head(CLOUD)).hex()}),
        rewritten(lambda it: it | {"names": ["other"]}),
        rewritten(lambda it: it | {"format": 2}),
        rewritten(without_the_domain),
        lambda file: file.write_text(file.read_text().replace("{", '{"tags": ["x"],', 1)),
        lambda file: file.write_text("[]"),
        lambda file: file.write_text(Path(store.find("old").describe()["file"]).read_text()),
        lambda file: key_file("ledger").write_bytes(
            signing_key("other") and key_file("other").read_bytes()
        ),
    ],
)
def test_a_tampered_resonant_is_refused_and_no_other_stands_in(carl, tamper):
    saved(Head(deep(2)), name="old")
    made = saved(LIKES_CLOUD, name="mine")
    rewritten(lambda it: it)(file := Path(made.describe()["file"]))
    assert store.find("mine") == made
    tamper(file)
    for reference in (made.id, made.id[:8], "mine"):
        with pytest.raises(CarlError, match="fails verification"):
            store.find(reference)
    done = carl("resonant", "eval", "last", "--json")
    assert (done.code, done.error["code"]) == (3, "carl.resonant.tampered")
    listed = carl("resonant", "list", "--json")
    assert listed.code == 3 and {it["id"]: it["verified"] for it in listed.json}[made.id] is False


def test_an_agent_fits_only_what_it_may_read(agent, tmp_path):
    bot = agent()
    for file in ("a.jsonl", tmp_path / "outside.jsonl"):
        completions(file, lambda it: it["cloud"], groups=20)
    made = bot.call("resonant.fit", sources=["a.jsonl"], depth=1)
    assert made["provenance"]["actor"].startswith("agent")
    with pytest.raises(CarlError) as caught:
        bot.call("resonant.fit", sources=[str(tmp_path / "outside.jsonl")])
    assert caught.value.exit_code == 3


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_the_bonus_stays_small_whatever_the_head_gives(scale):
    wild = Head(Node(Node(Node(CLOUD, Constant(0.5)), Constant(1)), Constant(1e300)))
    assert eml.evaluate(wild.tree, (0, 0, 0)) < -400 < 4e8 < eml.evaluate(wild.tree, (0, 1, 0))
    bonus = CoherenceReward(Coherence(resonant=saved(wild).id), RampState(ramped_steps=99))
    traces = [Trace(0.9, 1, cloud, 0.5, 0.9, 0, 0) for cloud in (1, 0)]
    for rewards in ([0, scale], [0, 0], [scale, scale]):
        gains = advantages(bonus.bonuses(traces, [1, 0], rewards, best=scale))
        assert 0 < gains[0] - gains[1] <= 0.15 * min(1, scale) * (1 + 1e-9)


def test_the_eml_reward_with_no_resonant_says_how_to_get_one(carl, project):
    project(training=GRPO | {"coherence": "eml"})
    done = carl("train", "--json")
    assert (done.code, done.error["code"]) == (2, "carl.resonant.not_found")
    assert "carl resonant fit" in done.error["hint"]


@pytest.mark.slow
def test_a_run_is_fitted_on_and_the_next_is_pinned_to_that_head(carl, project, scratch):
    project(training=GRPO | reward(scratch) | {"steps": 12, "learning_rate": 1e-3}, eval=UNGATED)
    first = carl("train", "--json")
    made = carl("resonant", "fit", "--name", "mine", "--json").json
    assert [(it["run_id"], it["groups"]) for it in made["provenance"]["sources"]] == [
        (first.json["run_id"], 48)
    ]
    for setting in ("training.coherence=eml", "training.coherence.resonant=mine"):
        run = carl("train", "--set", setting, "--json")
        config = yaml.safe_load(Path(run.json["run_dir"], "config.yaml").read_text())
        assert (run.code, config["training"]["coherence"]["resonant"]) == (0, made["id"])
        assert ("the newest is used" in run.err) == setting.endswith("eml")
    Path(made["file"]).write_text("{}")
    assert carl("train", "--set", "training.coherence.resonant=mine").code == 3
    carl("train", "--method", "sft", "--json")
    assert carl("resonant", "fit", "last", "--json").error["code"] == "carl.resonant.no_completions"


@pytest.mark.slow
def test_a_sweep_holds_its_heads_fixed(carl, project):
    first = saved(Head(Input("cloud"), 0, 1), name="first")
    project(training=GRPO | {"rewards": ["exact"], "coherence": "eml"})
    sweep = Sweeping(carl)
    sweep.ok("create")
    assert (
        sweep.read("sweep.yaml")["anchor"]["config"]["training"]["coherence"]["resonant"]
        == first.id
    )
    saved(Head(Input("multiscale"), 0, 1), name="second")
    for newest in ("training.coherence=eml", "training.coherence.resonant=last"):
        assert (
            sweep.refused("add", "--delta", "x", "--set", newest)["code"] == "carl.sweep.unpinned"
        )
    sweep.add("x", "training.coherence.resonant=second")
    sweep.edit_row(1, parameter_adequacy_plan=[{"training.coherence.resonant": "last"}])
    assert "carl.sweep.unpinned" in sweep.problems()


@pytest.mark.slow
def test_training_follows_the_head(carl, project, scratch):
    """Every task reward ties, so the head alone moves the weights."""
    tied = reward(scratch, "def f(completions, **_): return [1.0] * len(completions)")
    coherence = {"kind": "eml", "diversity": 0, "ramp_steps": 1}
    project(training=GRPO | tied | {"steps": 30, "coherence": coherence}, eval=UNGATED)
    runs = []
    for head in (
        LIKES_CLOUD,
        Head(Node(Constant(-9), Node(CLOUD, Constant(2)))),
        Head(Constant(1)),
    ):
        saved(head)
        runs.append(carl("train", "--json"))
    up, down, flat = (sum(line["cloud"] for line in run.history[-5:]) / 5 for run in runs)
    assert up > 2 * flat and down < flat
    assert same_weights(runs[2], carl("train", "--set", "training.coherence=none", "--json"))
    assert "carl.resonant.unproven" in runs[0].warning_codes
