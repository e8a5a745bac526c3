"""Inspect tasks for the tests. They are loaded by `carl eval inspect`, never imported."""

import asyncio
import contextlib
import json
import os
import random
from pathlib import Path

import anyio
from inspect_ai import Epochs, Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, GenerateConfig, get_model
from inspect_ai.scorer import Score, includes, match, mean, model_graded_qa, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool

HERE = Path(os.environ["TASK_DATA"])


def samples(file="test.jsonl"):
    rows = map(json.loads, (HERE / file).read_text().splitlines())
    return [Sample(row["prompt"], target=row["answer"]) for row in rows]


@scorer(metrics={"*": [mean()]})
def shape():
    async def score(state, target):
        said = state.output.completion
        return Score(value={"words": len(said.split()), "is_one": len(said.split()) == 1})

    return score


@task
def sorting(file="test.jsonl", shuffled=False, note=""):
    print("Loading, with STRAY =", os.environ.get("STRAY"))
    rows = samples(file)
    if shuffled:
        random.SystemRandom().shuffle(rows)
    config = GenerateConfig(max_tokens=4)
    return Task(rows, scorer=[match(location="exact"), shape()], config=config)


@scorer(metrics=[mean()])
def as_told():
    async def score(state, target):
        value = state.metadata["values"][state.epoch - 1]
        if value == "raise":
            raise RuntimeError("the scorer broke")
        return Score.unscored() if value is None else Score(value=value)

    return score


@task
def told(values, reducer=None):
    rows = [Sample(f"sort this {at}", metadata={"values": it}) for at, it in enumerate(values)]
    return Task(rows, scorer=as_told(), epochs=Epochs(len(values[0]), reducer))


@task
def configured(**config):
    return Task(samples(), scorer=includes(), config=GenerateConfig(**config))


@task
def two_turns():
    model = get_model()

    @solver
    def again():
        async def solve(state, generate):
            state.messages.append(ChatMessageUser(content=state.input_text))
            state.output = await model.generate(state.messages)
            state.messages.append(state.output.message)
            return state

        return solve

    return Task(samples(), solver=[generate(), again()], scorer=includes())


@task
def graded():
    @scorer(metrics=[mean()])
    def asks():
        async def score(state, target):
            said = await get_model(role="grader").generate(state.input_text)
            return Score(value=said.completion == target.text)

        return score

    return Task(samples(), scorer=asks())


@tool
def lookup():
    async def execute(name: str):
        """Look up a person's locker number.

        Args:
            name: The person's first name.
        """
        return {"ada": 4172, "bob": 9051}[name.lower()]

    return execute


@task
def with_tools():
    asked = "Use the lookup tool to find the locker number of {}."
    rows = [Sample(asked.format(name), target=n) for name, n in (("Ada", "4172"), ("Bob", "9051"))]
    return Task(rows, solver=[use_tools(lookup()), generate()], scorer=includes(), message_limit=8)


@task
def idle(seconds=0):
    @solver
    def wait():
        async def solve(state, generate):
            (HERE / "begun").touch()
            await asyncio.sleep(seconds)
            return state

        return solve

    return Task(samples(), solver=wait(), scorer=includes())


@task
def stubborn():
    @solver
    def wait():
        async def solve(state, generate):
            await anyio.to_thread.run_sync((HERE / "begun").touch)
            with anyio.CancelScope(shield=True):
                while True:
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.sleep(3600)

        return solve

    return Task(samples(), solver=wait(), scorer=includes())


@task
def graded_elsewhere():
    return Task(samples(), scorer=[model_graded_qa(model="mockllm/model"), includes()])
