"""What a run will cost, from real steps that change nothing and are written nowhere."""

import math
import time
from collections.abc import Sequence
from heapq import nlargest
from statistics import fmean
from typing import Any

from carl.data.rows import Row
from carl.engine.learner import Learner
from carl.engine.policy import Policy
from carl.runtime.operation import Context, Event
from carl.train.methods import METHODS
from carl.train.methods.step import Step
from carl.train.pipeline import load_policy, peak_memory
from carl.train.plan import Plan
from carl.train.progress import StageProgress
from carl.train.schema import Stage


def estimate(plan: Plan, device: str, context: Context) -> dict[str, Any]:
    context.emit(Event("activity", f"Loading {plan.config.model.base}"))
    policy = load_policy(plan, device, {})
    policy.poll = context.poll
    learner = Learner(policy)
    stages: list[dict[str, Any]] = []
    for stage in plan.stages:
        context.emit(Event("activity", f"Timing a step of {stage.method.upper()}"))
        seconds = _step_seconds(plan, stage, policy, learner)
        stages.append({"method": stage.method, "steps": plan.steps(stage), "step_seconds": seconds})
    context.emit(Event("activity", "Timing the evaluation"))
    validations = sum(
        math.ceil(plan.steps(s) / s.eval_every) + 1 for s in plan.stages if s.eval_every
    )
    evaluating = sum(
        exam.evaluator(policy).most_seconds(exam.rows) * (validations if name == "dev" else 2)
        for name, exam in plan.exams.items()
    )
    training = sum(stage["steps"] * stage["step_seconds"] for stage in stages)
    return {
        "seconds": training + evaluating,
        "train_seconds": training,
        "eval_seconds": evaluating,
        "stages": stages,
        **peak_memory(policy),
        "engine": policy.describe(),
    }


def _step_seconds(plan: Plan, stage: Stage, policy: Policy, learner: Learner) -> float:
    """The longest rows show the memory, and warm up. Then rows of every length show the time."""
    assert stage.batch_size
    rows, method = plan.rows(stage), METHODS[stage.method](plan, stage, policy, learner)
    learner.begin_stage()
    method.begin()

    def update() -> None:
        learner.step(0, stage.max_grad_norm, 0)

    def take(batch: Sequence[Row]) -> float:
        began = time.perf_counter()
        method.step(Step(1, batch, stage.seed, update), StageProgress())
        return time.perf_counter() - began

    take(nlargest(stage.batch_size, rows, key=_size))
    ordered, count = sorted(rows, key=_size), min(stage.batch_size, len(rows))
    typical = [ordered[(2 * at + 1) * len(rows) // (2 * count)] for at in range(count)]
    # A few very long rows make the mean batch larger than the typical one.
    return take(typical) * fmean(map(_size, rows)) / fmean(map(_size, typical))


def _size(row: Row) -> int:
    turns = (*row.messages, *row.chosen, *row.rejected)
    return 1 + len(row.text or "") + sum(len(turn["content"]) for turn in turns)
