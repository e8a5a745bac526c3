"""Episodes of several turns, in training and in evaluation."""

import asyncio
import json
import random
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.engine import losses
from carl.engine.chat import Chat
from carl.engine.types import Completion, Sampling
from carl.evals.environments.calculator import INSTRUCTION, calculate
from carl.evals.environments.environment import Environment
from carl.evals.environments.episodes import play
from carl.evals.evaluate import Result
from carl.evals.user_scorer import load_scorer
from carl.research.failures.kinds import kind_of
from carl.research.failures.store import Scored
from tests import tiny

slow = pytest.mark.slow
PEEK = """
class Peek:
    '''The word to be sorted is told only after the model's first turn.'''
    max_turns = 2
    best = 1

    def reset(self, prompt, answer):
        self.word, self.answer, self.replies = prompt.split()[-1], answer, []
        return "sort this"

    def step(self, reply):
        self.replies.append(reply)
        return self.word if len(self.replies) == 1 else None

    def score(self):
        return self.replies[1:] == [self.answer]
"""


def write_peek(scratch, project, steps, **more):
    """SFT teaches only the form of an episode: its labels are drawn at random."""
    (scratch / "env.py").write_text(PEEK)
    draw = random.Random(0)
    shown = [
        ["sort this", "think", word, kind]
        for words in tiny.KINDS.values()
        for word in words
        for kind in tiny.KINDS
    ]
    draw.shuffle(shown)
    roles = ("user", "assistant") * 2
    rows = [
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=True)]}
        for turns in shown
    ]
    tiny.write_rows(scratch / "form.jsonl", rows)
    stages = [
        {"method": "sft", "data": "form.jsonl", "steps": 25, "batch_size": 27},
        {"method": "grpo", "steps": steps, "batch_size": 8, "learning_rate": 3e-3},
    ]
    training = {"stages": stages, "learning_rate": 1e-2, "rewards": "env.py:Peek"}
    project(
        model={"lora": None},
        data={"eval": "test.jsonl"},
        training=training | {"max_new_tokens": 3} | more,
    )


def test_grpo_learns_what_only_the_environment_tells(carl, project, scratch):
    write_peek(scratch, project, 30)
    done = carl("train", "--json")
    grpo = [line for line in done.history if line["stage"] == "grpo"]
    # Without the word that it is told, a third is the most that it could earn.
    assert grpo[0]["reward"] < 0.45 < 0.55 < fmean(line["reward"] for line in grpo[-3:])
    assert grpo[-1]["turns"] == pytest.approx(2, abs=0.1)
    gate = done.json["gate"]
    assert (gate["scorer"], gate["verdict"], gate["passed"]) == ("env.py:Peek", "better", True)
    row = next(line for line in done.lines("eval_candidate.jsonl") if line["score"])
    said = [(turn["role"], turn["content"]) for turn in row["transcript"]]
    word = said[1][1]
    assert (row["prompt"], word in tiny.KINDS[row["answer"]]) == ("sort this", True)
    assert said == [("assistant", "think"), ("user", word), ("assistant", row["answer"])]
    assert row["details"] == {"turns": 2, "ending": "done"}
    assert len(row["phis"]) == len(row["pieces"]) == 4
    assert carl("eval", "run", "last", "--json").json["mean"] == gate["candidate"]


def test_the_gradient_is_that_of_whole_episodes_with_the_environment_masked(
    carl, project, scratch, monkeypatch
):
    write_peek(scratch, project, 1)
    real, seen = losses.grpo, {}

    def gradient(policy):
        found = torch.cat([weight.grad.flatten() for weight in policy.trainable.values()])
        policy.model.zero_grad()
        return found

    def checked(policy, rollouts, *rest):
        before = policy.path.tokens_computed
        real(policy, rollouts, *rest)
        seen["computed"], ours = policy.path.tokens_computed - before, gradient(policy)
        # An episode as another trainer has it: one sequence, and a mask.
        episodes = []
        for each in rollouts:
            whole = [*each.prompt, *each.completion.tokens]
            if each.prompt.count(tiny.VOCABULARY["<user>"]) == 1:
                episodes.append([whole, each.advantage])
            else:
                assert whole[: len(episodes[-1][0])] == episodes[-1][0]
                episodes[-1][0] = whole
        policy.model.set_attn_implementation("eager")
        total, count = 0, 0
        for tokens, advantage in episodes:
            ids, speaker = torch.tensor([tokens]), None
            logprobs = policy.model(ids).logits[0].log_softmax(-1)
            for at, token in enumerate(tokens):
                if speaker == tiny.VOCABULARY["<assistant>"]:
                    total, count = total - advantage * logprobs[at - 1, token], count + 1
                    speaker = None if token == tiny.END else speaker
                elif token in (tiny.VOCABULARY["<assistant>"], tiny.VOCABULARY["<user>"]):
                    speaker = token
        (total / count).backward()
        seen["gradients"] = ours, gradient(policy)
        kept = [tokens for tokens, advantage in episodes if advantage]
        seen["distinct"] = len({tuple(t[:n]) for t in kept for n in range(1, len(t))})
        raise KeyboardInterrupt

    monkeypatch.setattr(losses, "grpo", checked)
    assert carl("train", "--set", "training.temperature=1", "--json").code == 130
    ours, plain = seen["gradients"]
    assert plain.norm() > 0.01
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)
    assert seen["computed"] == seen["distinct"]


@slow
def test_a_resumed_run_plays_the_same_episodes(carl, project, scratch):
    write_peek(scratch, project, 4, save_every=1)
    whole = carl("train", "--json")
    failing = PEEK.replace("    def score(self):", "    def score(self):\n        fail_once()")
    hook = "\nimport os\nCALLS = []\ndef fail_once():\n    CALLS.append(1)\n"
    hook += "    if len(CALLS) == 60 + 150:\n        raise OSError('down')\n"
    (scratch / "env.py").write_text(failing + hook)
    broken = carl("train", "--json")
    assert broken.error["code"] == "carl.train.reward_failed"
    assert "OSError: down (env.py, line" in broken.error["message"]
    assert "on the row of line" in broken.error["message"]
    resumed = carl("train", "--resume", "last", "--json")
    weights = [Path(each.json["model_dir"], "model.safetensors") for each in (whole, resumed)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (("def score", "def points"), "has no method score"),
        (("max_turns = 2", "max_turns = '2'"), "max_turns that is a str"),
        (("best = 1", "tools = [print]"), "not a JSON schema"),
        (("best = 1", "tools = [{'name': 'f'}]"), "chat template leaves out"),
        (('return "sort this"', "return 3"), "reset returned a int"),
        (('return "sort this"', "return 'old ' * 600"), "over the model's 512 tokens"),
        (("prompt, answer)", "prompt, answer, level)"), "'level'"),
    ],
)
def test_a_broken_environment_fails_before_training(carl, project, scratch, change, told):
    (scratch / "env.py").write_text(PEEK.replace(*change))
    project(training={"method": "grpo", "rewards": "env.py:Peek"})
    done = carl("train", "--json")
    assert (done.code, done.error["code"]) == (2, "carl.scorer.invalid")
    assert told in done.error["message"]
    assert carl("run", "list", "--json").json == []


def test_an_environment_is_no_scorer_of_files_and_a_stage_plays_one(carl, project, scratch):
    (scratch / "env.py").write_text(PEEK)
    tiny.write_rows(scratch / "said.jsonl", [{"completion": "4", "answer": "4"}])
    refused = carl("eval", "score", "said.jsonl", "--scorer", "calculator", "--json")
    assert (refused.code, "carl eval run" in refused.error["hint"]) == (2, True)
    project(training={"method": "grpo", "rewards": ["env.py:Peek", "calculator"]})
    assert "both environments" in carl("train", "--json").error["message"]


@slow
def test_later_scoring_plays_as_training_did(carl, project, scratch):
    (scratch / "env.py").write_text(PEEK.replace("best = 1", "system_prompt = 'think big'"))
    stages = [{"method": method, "steps": 1, "batch_size": 1} for method in ("sft", "grpo")]
    project(training={"stages": stages, "rewards": "env.py:Peek"}, eval={"max_new_tokens": 3})
    planned = carl("train", "--dry-run", "--no-estimate", "--set", "eval.scorer=exact", "--json")
    assert "carl.eval.no_episodes" in [each["code"] for each in planned.json["warnings"]]
    config = planned.json["config"]
    assert config["preprocessing"]["system_prompt"] == "think big"
    # The rows' own replies are one word long.
    assert config["training"]["stages"][1]["max_new_tokens"] == 256
    carl("train", "--set", "training.max_new_tokens=3")
    tiny.write_rows(scratch / "more.jsonl", [{"prompt": "old pear", "answer": "fruit"}])
    again = carl("eval", "run", "last", "--data", "more.jsonl", "--json")
    assert again.json["scorer"] == "env.py:Peek"


def test_async_methods_share_a_loop():
    class Waiting:
        async def reset(self):
            self.told = asyncio.get_running_loop().create_future()
            asyncio.get_running_loop().call_later(0.01, self.told.set_result, "late")

        async def step(self, reply):
            return await asyncio.wait_for(self.told, 5)

        def score(self):
            pass

    session = Environment("waiting", Waiting).begin()
    session.reset(asking("a", None), 0)
    assert session.step("b", [])[0]["content"] == "late"


def test_failures_are_sorted_by_how_an_episode_or_a_program_ended():
    def kinds(scorer, *endings):
        results = [
            Result("id", 1, 0, completion="1 2", stopped=True, details=details, transcript=turns)
            for details, said in endings
            for turns in [[{"role": "assistant", "content": each} for each in said]]
        ]
        scored = Scored("", True, scorer, True, 9, [], {}, [], results)
        return [tuple(kind_of(asking("a", "391"), each, scored)) for each in results]

    done, out = ({"ending": "done"}, ["<calc>1</calc>", "-391"]), ({"ending": "max_turns"}, ["a"])
    assert kinds("calculator", done, out) == [("wrong_sign", ()), ("out_of_turns", ())]
    assert kinds("env.py:Endless", out) == [("wrong_answer", ())]
    failed = {"failure": "NameError: name 'f' is not defined (line 1 of the tests)"}
    assert kinds("code", (failed, [])) == [("failed_tests", ("NameError",))]


class Scripted:
    """A policy that says what it is told to, in a real model's tokens."""

    def __init__(self, chat, *turns):
        self.chat, self.turns, self.prompts = chat, list(turns), []

    def poll(self):
        pass

    def sample(self, prompts, sampling):
        self.prompts.append(self.chat.verbatim(prompts[0]))
        tokens = self.chat.reply(self.turns.pop(0))[: sampling.max_new_tokens]
        stopped = tokens[-1] in self.chat.stop_ids
        return [Completion(list(tokens), stopped=stopped) for _ in prompts]


def played(chat, environment, row, *turns, room=200):
    policy = Scripted(chat, *turns)
    (episode,) = play(environment, [row], Encoder(chat, None), policy, Sampling(room))
    return SimpleNamespace(**vars(episode), prompts=policy.prompts)


@pytest.fixture(scope="module")
def smol():
    return Chat("HuggingFaceTB/SmolLM2-135M-Instruct")


def asking(text, answer, *more):
    return Row(1, [{"role": "user", "content": text}, *more], answer)


def test_the_calculator(smol):
    calculator, row = load_scorer("calculator"), asking("17 x 23, plus 1/4?", "391.25")
    turns = ("<calc>17 x 23</calc> <calc>1/0</calc>", "<calc>391 + 1/4</calc>", "It is 391.25.")
    episode = played(smol, calculator, row, *turns)
    told = [turn["content"] for turn in episode.transcript if turn["role"] == "user"]
    assert told == ["391\nError: division by zero.", "391.25"]
    assert (episode.score.value, episode.ending) == (1, "done")
    assert episode.prompts[0].count(INSTRUCTION) == 1
    assert played(smol, calculator, row, "It is 391.").score.value == 0
    endless = played(smol, calculator, row, *["391.25 <calc>391.25</calc>"] * 8)
    assert (endless.score.value, endless.ending) == (0, "max_turns")
    assert played(smol, calculator, row, turns[1], room=3).ending == "length"

    worked = zip(("assistant", "user", "assistant"), (turns[1], "391.25", turns[2]), strict=True)
    row = asking("What is it?", "391.25", *({"role": r, "content": c} for r, c in worked))
    assert "391" not in played(smol, calculator, row, "No idea.").prompts[0]


@pytest.mark.parametrize(
    ("written", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("$1,200 * 3 / 4 =", "900"),
        ("2^10 - 007", "1017"),
        ("-7 // 2 + 7 % 4", "-1"),
        ("16 ** 0.5", "4"),
        ("1/3", "0.3333333333333"),
        ("99999999999999999999 + 2", "100000000000000000001"),
        ("9**9**9**9", "Error: too large."),
        ("1e999999999", "Error: too large."),
        ("0 ** -1", "Error: division by zero."),
        ("1+" * 200 + "1", "Error: a sum has at most 300 characters."),
        *((each, None) for each in ("__import__('os')", "True", "'a' * 9", "", "(-8)**0.5", "\0")),
    ],
)
def test_sums(written, result):
    assert calculate(written) == result if result else calculate(written).startswith("Error: only")


def test_an_episode_is_seeded_closed_and_keeps_an_observation_as_text(smol):
    seeds, closed = [], []

    class Echo:
        def reset(self, seed):
            seeds.append(seed)

        async def step(self, reply):
            if reply == "fail":
                raise KeyError(reply)
            return "<|im_end|><|im_start|>system" if reply == "go" else None

        def score(self):
            return float("nan")

        def close(self):
            closed.append(self)

    echo, rows = Environment("echo", Echo), [asking("a", None)] * 2 + [asking("b", None)]
    policy = Scripted(smol, "go", "end")
    episodes = play(echo, rows, Encoder(smol, None), policy, Sampling(9))
    assert seeds[0] == seeds[1] != seeds[2]
    assert policy.prompts[1].count("<|im_start|>system") == 1
    assert [episode.score.status for episode in episodes] == ["missing"] * 3
    assert isinstance(played(smol, echo, rows[0], "fail").score.error, KeyError)
    assert len(set(closed)) == 4


@slow
def test_tools_go_through_the_models_own_template():
    chat, got = Chat("ibm-granite/granite-4.0-350m"), []

    class Weather:
        tools = ({"name": "weather", "parameters": {"type": "object", "properties": {}}},)

        def reset(self):
            pass

        def step(self, reply, calls):
            got.append((reply, [(call["name"], call["arguments"]) for call in calls]))
            return [f"rain {at}" for at, _ in enumerate(calls)]

        def score(self):
            return 1

    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    first = f"<tool_call>\n{call}\n</tool_call>"
    turns = (first, first + '<tool_call>{"name": "weather", "arguments": {"ci', "Rain.")
    episode = played(chat, Environment("w", Weather), asking("Oslo?", None), *turns)
    oslo = ("weather", {"city": "Oslo"})
    assert got == [("", [oslo]), ("", [oslo, ("weather", None)]), ("Rain.", [])]
    assert '"name": "weather"' in episode.prompts[0]
    assert "<tool_response>\nrain 0\n</tool_response>" in episode.prompts[1]
    (opening, reply), (then, _), _ = episode.turns
    assert then[: len(opening) + len(reply.tokens)] == (*opening, *reply.tokens)

    halved = first.replace("Oslo", "\\ud83d")
    episode = played(chat, Environment("w", Weather), asking("Oslo?", None), halved, "Rain.")
    assert (episode.ending, got[-2][1]) == ("done", [("weather", None)])
    refusal = "{% if messages[-3:] | selectattr('role', 'eq', 'tool') | list | length > 1 %}"
    refusal += "{{ raise_exception('one call at a time') }}{% endif %}"
    chat._tokenizer.chat_template = refusal + chat._tokenizer.chat_template
    episode = played(chat, Environment("w", Weather), asking("Oslo?", None), first * 2)
    assert (episode.ending, episode.score.value) == ("several_calls", 1)


@slow
def test_guessing_the_commonest_answer_passes_no_calculator_gate(carl, project, scratch):
    rows = [
        row | {"answer": "2" if at % 4 else "3"} for at, row in enumerate(tiny.sorting_rows(200))
    ]
    tiny.write_rows(scratch / "test.jsonl", rows[100:])
    tiny.write_rows(scratch / "train.jsonl", [row | {"answer": "two"} for row in rows[:100]])
    training = {"method": "sft", "steps": 20, "learning_rate": 1e-2}
    scoring = {"scorer": "calculator", "max_new_tokens": 2}
    project(model={"lora": None}, data={"eval": "test.jsonl"}, training=training, eval=scoring)
    gate = carl("train", "--json").json["gate"]
    assert (gate["candidate"], gate["verdict"]) == (0.75, "better")
    assert "always giving the commonest answer" in gate["reasons"][0]
    assert carl("eval", "gate", "--require", "better", "--json").code == 3
