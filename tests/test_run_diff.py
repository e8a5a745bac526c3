"""`carl run diff`."""

import shlex
import shutil

import pytest

from carl_core.errors import Refused
from tests.stored_runs import grpo, sft, store

WRONG, RIGHT = [0] * 20, [1] * 20


def diff(carl, a, b, *flags):
    """As JSON and as text, both of which must exit 0."""
    ids = [getattr(each, "id", each) for each in (a, b)]
    found, shown = (carl("run", "diff", *ids, *flags, *form) for form in (["--json"], []))
    assert (found.code, shown.code) == (0, 0), found.out + shown.err
    return found.json, shown.out


def keys(differences):
    return [each["key"] for each in differences]


def test_it_gives_the_comparison_the_coherence_and_the_step_where_they_part(carl):
    settling = [0.9 - 0.3 * 0.7**at for at in range(12)]
    a = store(WRONG, WRONG, history=sft(3, 2) + grpo(settling))
    b = store(WRONG, RIGHT, history=sft(3, 2) + grpo([settling[0], *[0.8, 0.5, 0.7] * 3]))
    found, shown = diff(carl, a, b, "--steps")
    assert found["comparison"] == carl("eval", "compare", a.id, b.id, "--json").json
    assert "B is better than A" in shown
    assert found["a"]["training"] == {
        "steps": 12,
        "mean_phi": pytest.approx(sum(settling) / 12),
        "crystallizations": 24,
    }
    assert found["b"]["held_out"] == {"replies": 20, "mean_phi": 0.725, "crystallizations": 20}
    assert found["a"]["contraction"]["q_hat"] == pytest.approx(0.7)
    assert [found[side]["contraction"]["holds"] for side in "ab"] == [True, False]
    assert "they part at step 4: phi 0.69 -> 0.8" in shown
    assert [step["differs"] for step in found["steps"][:4]] == [[], [], [], ["phi"]]
    assert (len(found["steps"]), found["steps"][-1]["b"], shown.count("only A")) == (14, None, 2)


@pytest.mark.parametrize(
    ("theirs", "status", "step", "cause", "said"),
    [
        (sft(3, 2, 1 + 1e-9), "completed", None, None, "they agree on all 3"),
        (sft(3, 2), "failed", 3, "length", "B had ended"),
        (sft(3, 2), "running", None, None, "that both have taken so far"),
        (sft(3, None, 1), "completed", 2, "metrics", "loss 2.0 -> none"),
        (sft(3) + grpo([0.5, 0.6]), "completed", 2, "stage", "stage sft -> grpo"),
    ],
)
def test_where_they_part(carl, theirs, status, step, cause, said):
    found, shown = diff(carl, store(history=sft(3, 2, 1)), store(history=theirs, status=status))
    parted = found["first_divergence"] or {}
    assert (parted.get("step"), parted.get("cause"), found["steps"]) == (step, cause, None)
    assert said in shown


def test_a_tolerance_lets_rounding_pass(carl):
    a, b = store(history=sft(3, 2.001, 1.5)), store(history=sft(3, 2, 1))
    assert diff(carl, a, b, "--tolerance", "0.01")[0]["first_divergence"]["step"] == 3
    assert carl("run", "diff", a.id, b.id, "--tolerance", "nan").code == 2


def test_contraction_is_of_the_last_stage_that_sampled(carl):
    run = store(history=grpo([0.1, 0.9] * 10, 0) + grpo([0.5**at for at in range(8)], 1))
    probed = diff(carl, run, run)[0]["a"]["contraction"]
    assert (probed["points"], probed["q_hat"]) == (8, pytest.approx(0.5))


def test_runs_that_cant_be_paired_say_why_and_show_the_rest(carl):
    a = store(WRONG, RIGHT, history=sft(3), older=True)
    found, shown = diff(carl, a, store(WRONG, RIGHT, history=sft(4), scorer="loss"))
    assert (found["comparison"], found["not_compared"]["code"]) == (None, "carl.eval.unpaired")
    assert (keys(found["config"]), found["first_divergence"]["step"]) == (["eval.scorer"], 1)
    assert found["a"]["held_out"] == {"replies": 20, "mean_phi": 0.725, "crystallizations": None}
    assert "was scored by exact" in shown
    fewer = store(WRONG[:12], RIGHT[:12])
    assert f"`carl eval compare {a.id} {fewer.id} --common`" in diff(carl, a, fewer)[1]


@pytest.mark.slow
def test_a_hint_can_be_followed_for_runs_that_hold_no_model(carl, project, tiny_model):
    scoring = ("eval", "run", tiny_model(), "--data", "test.jsonl", "--json", "--scorer")
    a, b = (carl(*scoring, scorer).json["run_id"] for scorer in ("exact", "contains"))
    command = diff(carl, a, b)[0]["not_compared"]["hint"].split("`")[1]
    again = carl(*shlex.split(command)[1:], "--json").json
    assert diff(carl, a, again["run_id"])[0]["comparison"]["n"] == 60
    assert tiny_model() in carl("run", "layers", a, "--json").error["hint"]
    killed = store(status="killed")
    assert "eval run" not in diff(carl, killed, a)[0]["not_compared"]["hint"]


def test_a_path_differs_only_if_its_content_and_its_place_do(carl):
    def run(folder, data, rows, code):
        train, reward = f"{folder}/{data}", f"{folder}/reward.py"
        made = store(
            config={"data": {"train": train}, "training": {"rewards": [f"{reward}:f"]}},
            surface={"data": {"train": {"path": train, "sha256": rows}}, "code": {reward: code}},
        )
        made.update(folder=folder)
        return made

    first = run("/one", "a.csv", "11", "cc")
    for other, config, inputs in (
        (run("/two", "renamed.csv", "11", "cc"), [], []),
        (run("/two", "a.csv", "22", "dd"), [], ["data.train.sha256", "code.reward.py"]),
        (run("/one", "b.csv", "22", "cc"), ["data.train"], ["data.train.sha256"]),
    ):
        found = diff(carl, first, other)[0]
        assert (keys(found["config"]), keys(found["inputs"])) == (config, inputs)
    assert found["config"] == [{"key": "data.train", "a": "a.csv", "b": "b.csv"}]


def test_one_method_lines_up_with_a_cascades_first_stage(carl):
    first = {"method": "sft", "steps": 9, "seed": 0}
    stages = [first, first | {"method": "grpo"}]
    cascade = store(config={"training": {"method": "cascade", "seed": 0, "stages": stages}})
    alone = store(config={"training": first | {"steps": 5, "stages": None}})
    assert diff(carl, alone, cascade)[0]["config"] == [
        {"key": "training.method", "a": "sft", "b": "cascade"},
        {"key": "training.stages.0.steps", "a": 5, "b": 9},
        {"key": "training.stages.1", "a": None, "b": stages[1]},
    ]


def test_values_stay_text_and_secrets_are_masked(carl, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "kept-out-of-every-diff")
    opening = "Be brief. " * 30
    a = store(config={"preprocessing": {"system_prompt": opening + "Say no."}})
    prompt = opening + "Say \x1b[2J[red] kept-out-of-every-diff"
    b = store(config={"preprocessing": {"system_prompt": prompt}}, name="x\nVerdict better")
    found, shown = diff(carl, a, b)
    assert found["config"][0]["b"].endswith("[red] [secret]")
    assert "Say no." in shown and "[red] [secret]" in shown
    assert "\x1b" not in shown and "\nVerdict" not in shown


def test_bad_runs_are_named(carl):
    run = store(history=sft(3, 2))
    assert carl("run", "diff", run.id, "nothing", "--json").error["code"] == "carl.run.not_found"
    history = run.path / "train_history.jsonl"
    history.write_text(history.read_text() + '{"step": 3, "lo')
    assert diff(carl, run.path, run)[0]["common_steps"] == 2
    history.write_text(history.read_text() + "\n")
    assert "line 3 is not JSON" in carl("run", "diff", run.id, run.id, "--json").error["message"]


def test_an_agent_reads_no_run_outside_its_project(agent, scratch):
    run = store(history=sft(3))
    outside = shutil.copytree(run.path, scratch.parent / "elsewhere")
    bot = agent()
    assert bot.call("run.diff", a=run.id, b="last")["common_steps"] == 1
    with pytest.raises(Refused):
        bot.call("run.diff", a=run.id, b=str(outside))


@pytest.mark.slow
def test_real_runs(carl, project, scratch, monkeypatch):
    stages = [{"method": "sft", "steps": 3}, {"method": "grpo", "steps": 7}]
    training = {"method": "cascade", "stages": stages, "group_size": 4, "max_new_tokens": 3}
    project(data={"eval": "test.jsonl"}, training=training, eval={"gate": "none"})

    def train(*settings):
        flags = [word for each in settings for word in ("--set", each)]
        return carl("train", *flags, "--json").json["run_id"]

    first = train()
    monkeypatch.chdir(
        shutil.copytree(scratch, scratch.parent / "copy", ignore=lambda *_: [".carl"])
    )
    found = diff(carl, first, train())[0]
    assert [found[key] for key in ("config", "inputs", "first_divergence")] == [[], [], None]
    assert (found["comparison"]["gain"], found["a"]["contraction"]["points"]) == (0, 7)

    found = diff(carl, first, train("training.stages.0.learning_rate=0.02"))[0]
    assert keys(found["config"]) == ["training.stages.0.learning_rate"]
    # The first step is measured before any weight has moved.
    assert found["first_divergence"]["step"] == 2

    scored = carl("eval", "run", first, "--json").json["run_id"]
    found, shown = diff(carl, first, scored, "--steps")
    assert (found["comparison"]["gain"], found["first_divergence"]) == (0, None)
    assert f"the adapter of run {first}" in shown and "B took no training step" in shown
    for run in (first, scored):
        assert carl("run", "report", run, "--json").json["rows"]["total"] == 60
