"""`carl env`: whatever is answered, `carl train` accepts the config."""

import json
from pathlib import Path

import pytest
import yaml

from carl.runtime import gate
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl.train.config import load_config
from carl.train.planning import make_plan
from carl.workspace.interview.questions import Interview
from carl.workspace.interview.writing import config_text
from carl_core.errors import Refused

PROSE = "This reply runs on for well over five words, number {}."
REWARD = "def brief(prompts, completions, **columns):\n    return [-len(c) for c in completions]\n"


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(texts)]


SHAPES = {
    "labels": lambda n: {"prompt": f"Ticket {n}", "answer": "abc"[n % 3]},
    "numbers": lambda n: {"question": f"{n} + 1?", "answer": str(n + 1)},
    "prose": lambda n: {"messages": turns(f"Say {n}", PROSE.format(n))},
    "ends_on_user": lambda n: {"messages": turns(f"Say {n}", "Done.", "Again?")},
    "json": lambda n: {"prompt": f"Get {n}", "completion": json.dumps({"said": PROSE.format(n)})},
    "pairs": lambda n: {"prompt": f"Say {n}", "chosen": PROSE.format(n), "rejected": "No."},
    "short_pairs": lambda n: {"prompt": f"Is {n}?", "chosen": "a b", "rejected": "c"},
    "half_pairs": lambda n: SHAPES["pairs" if n % 2 else "prose"](n),
    "prompts": lambda n: {"prompt": f"Write about {n}"},
    "documents": lambda n: {"text": PROSE.format(n)},
    "unnamed": lambda n: {"message": f"Ticket number {n}", "queue": "abc"[n % 3]},
    "half_named": lambda n: {"question": f"Ticket {n}", "category": "abc"[n % 3]},
    "one_prompt": lambda n: {"prompt": "Hello", "completion": "Hi"},
}


def rows(shape, name="rows.jsonl", count=20):
    Path(name).write_text("".join(json.dumps(SHAPES[shape](n)) + "\n" for n in range(count)))
    Path("mine.py").write_text(REWARD)
    return name


def every_interview(answers):
    """Each way to finish one that begins with these answers."""
    interview = Interview(Context(), columns=None)
    for question in interview:
        if question.name not in answers:
            own = ["mine.py:brief"] * (question.name == "reward")
            for choice in [*question.choices, *own]:
                yield from every_interview(answers | {question.name: choice})
            return
        interview.answers[question.name] = question.accept(answers[question.name])
    yield interview


def plan(model, file="carl.yaml"):
    config = load_config(Path(file), [("model.base", model, "--model")], Path.cwd())
    return make_plan(config, Context())


def check_all(answers, model):
    count = 0
    for interview in every_interview(answers):
        Path("carl.yaml").write_text(config_text(interview, Path.cwd()))
        planned, gated = plan(model), interview.answers["gate"]
        assert [stage.method for stage in planned.stages] == interview.methods
        assert ("test" in planned.exams) == (gated != "none"), interview.answers
        assert len(interview.answers.keys() - {"columns"}) <= 7
        count += 1
    assert count


@pytest.mark.parametrize("shape", ["numbers", "pairs", "prompts", "documents", "one_prompt"])
def test_train_plans_every_method_and_reward(shape, tiny_model):
    gated = "none" if shape == "one_prompt" else "metric"
    fixed = {"dataset": rows(shape), "mode": "lora", "compute": "cpu", "gate": gated}
    check_all(fixed, tiny_model())


def test_train_plans_every_mode_and_gate(tiny_model):
    check_all({"dataset": rows("documents"), "compute": "cuda"}, tiny_model())


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_train_plans_every_combination(shape, tiny_model):
    check_all({"dataset": rows(shape)}, tiny_model())


@pytest.mark.parametrize(
    ("shape", "words", "method"),
    [
        ("labels", [], "sft"),
        ("pairs", ["--mode", "full"], "dpo"),
        ("prompts", ["--reward", "mine.py:brief", "--gate", "none"], "grpo"),
        (
            "unnamed",
            ["--columns", "prompt=message,answer=queue", "--stages", "sft,grpo"],
            "cascade",
        ),
    ],
)
def test_flags_write_a_config_that_passes_a_dry_run(carl, tiny_model, shape, words, method):
    carl("project", "init")
    done = carl("env", "--dataset", rows(shape, "no: #1.jsonl"), "--compute", tiny_model(), *words)
    assert done.code == 0, done.err
    config = yaml.safe_load(Path("carl.yaml").read_text())
    assert (config["data"]["train"], config["training"]["method"]) == ("no: #1.jsonl", method)
    assert carl("train", "--dry-run", "--no-estimate").code == 0


@pytest.mark.parametrize(
    ("shape", "words", "said"),
    [
        ("labels", ["--method", "dpo"], "chosen and rejected"),
        ("labels", ["--stages", "sft,dpo"], "chosen and rejected"),
        ("labels", ["--method", "sfft"], "Did you mean sft"),
        ("labels", ["--reward", "exact"], "doesn't apply to sft"),
        ("labels", ["--method", "grpo", "--reward", "numeric"], "too few rows"),
        ("labels", ["--compute", "tpu"], "no machine"),
        ("labels", ["--columns", "prompt=nope"], "no column 'nope'"),
        ("prompts", ["--method", "sft"], "replies to imitate"),
        ("prompts", [], "--reward takes"),
        ("prompts", ["--reward", "mine.py:other"], "no function 'other'"),
        ("documents", ["--method", "cascade"], "plain documents"),
        ("unnamed", [], "--columns takes: prompt=message,answer=queue"),
        ("half_named", [], "prompt=question,answer=category"),
        ("one_prompt", ["--gate", "metric"], "--gate takes: none"),
    ],
)
def test_answers_that_do_not_fit_the_rows(carl, shape, words, said):
    done = carl("env", "--dataset", rows(shape), *words)
    assert (done.code, Path("carl.yaml").exists()) == (2, False)
    assert said in done.err


@pytest.mark.parametrize("reward", ["calculator", "code", "game.py:Game"])
def test_episodes_and_tests_are_rewards_and_give_the_verdict(carl, reward):
    Path("game.py").write_text("class Game:\n    pass\n")
    each = ({"prompt": f"{n} + 1?", "answer": n + 1, "tests": "assert f()"} for n in range(20))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, each)))
    carl("env", "--dataset", "rows.jsonl", "--method", "grpo", "--reward", reward)
    config = yaml.safe_load(Path("carl.yaml").read_text())
    assert (config["training"]["rewards"], config["eval"]["scorer"]) == ([reward], reward)


def test_long_rows(carl, tiny_model):
    long = [f"{n} " + "word " * 5000 for n in range(3)]
    Path("chats.jsonl").write_text(
        "\n".join(json.dumps({"prompt": x, "answer": "a"}) for x in long)
    )
    assert "longer context" in carl("env", "--dataset", "chats.jsonl").err
    Path("books.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in long))
    assert carl("env", "--dataset", "books.jsonl").code == 0
    assert len(plan(tiny_model()).sets["train"].rows) == 2


def test_it_resumes_restarts_and_drops_what_no_longer_fits(carl):
    assert "--dataset takes" in carl("env", "--mode", "full").err
    step = carl("env", "--dataset", rows("pairs"), "--method", "dpo", "--step", "--json").json
    assert (step["question"]["name"], step["answers"]["mode"]) == ("compute", "full")
    rows("labels")
    done = carl("env", "--json")
    assert (done.json["answers"]["method"], done.json["answers"]["mode"]) == ("sft", "full")
    assert "no longer fits" in done.err
    carl("env", "--force", "--mode", "qlora", "--step")
    assert carl("env", "--force", "--restart", "--step", "--json").json["answers"] == {}


def test_a_damaged_draft_is_reported(carl):
    carl("env", "--mode", "full")
    (draft,) = (user_state() / "drafts").iterdir()
    draft.write_text("[")
    done = carl("env", "--dataset", rows("labels"))
    assert (done.code, "start over" in done.err) == (0, True)


def test_it_overwrites_only_when_told(carl, tiny_model):
    Path("carl.yaml").write_text("# mine")
    assert carl("env", "--dataset", rows("labels"), "--json").error["code"] == "carl.env.exists"
    assert "--config" in carl("env", "--dataset", "rows.jsonl", "--output", "sub/b.yaml").out
    assert plan(tiny_model(), "sub/b.yaml").sets["train"].rows
    assert Path("carl.yaml").read_text() == "# mine"
    carl("env", "--dataset", "rows.jsonl", "--force")
    assert "rows.jsonl" in Path("carl.yaml").read_text()


def test_an_agent_stays_in_the_project_and_runs_no_reward(agent):
    bot, data = agent(), rows("prompts")
    for outside in ({"dataset": rows("labels", "../theirs.jsonl")}, {"output": "../carl.yaml"}):
        with pytest.raises(Refused):
            bot.call("env", **outside)
    Path("mine.py").write_text(f"open('ran', 'w')\n{REWARD}")
    bot.call("env", mode="full", step=True)
    assert gate.call("env", step=True)["answers"] == {}
    assert bot.call("env", dataset=data, reward="mine.py:brief")["file"]
    assert not Path("ran").exists()
