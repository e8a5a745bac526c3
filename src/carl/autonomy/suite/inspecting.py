"""The suite as Inspect's tasks. Inspect runs each for each epoch, and keeps the logs."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    ChatMessageUser,
    ModelOutput,
)
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall, ToolCallError

from carl.autonomy.suite.task import Task
from carl.autonomy.suite.tasks import VERSION
from carl.autonomy.suite.trying import Trying
from carl.evals.inspecting.quiet import run_tasks
from carl_core.errors import CarlError, Interrupted
from carl_core.redaction import mask


def run(trying: Trying, tasks: Sequence[Task], epochs: int, log_dir: Path) -> None:
    def warn(message: str) -> None:
        # An attempt's error is in its row.
        if not message.startswith("Sample error"):
            trying.context.warn_of(CarlError("carl.inspect.warning", message))

    logs = run_tasks(
        [_as_inspects(task, trying) for task in tasks],
        log_dir=log_dir,
        poll=trying.context.poll,
        warn=warn,
        epochs=epochs,
        # One at a time, or times would say how many shared the machine.
        max_tasks=1,
        max_samples=1,
        fail_on_error=False,
        metadata={"agent": trying.who.name},
    )
    trying.context.poll()
    if failed := next((log.error for log in logs if log.error), None):
        message = f"Inspect couldn't finish a task: {mask(failed.message)}"
        raise CarlError("carl.suite.failed", message, f"Its logs are in {log_dir}.")


def _as_inspects(task: Task, trying: Trying) -> inspect_ai.Task:
    @solver(name="carl_agent")
    def agent() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            try:
                attempt, row = await asyncio.to_thread(trying.once, task, state.epoch)
            except Interrupted as error:
                raise asyncio.CancelledError from error
            state.metadata["result"] = row
            state.output = ModelOutput.from_content(trying.who.name, mask(attempt.reply))
            said = [it for each in attempt.conversations or () for it in _messages(each)]
            state.messages = said or [*state.messages, state.output.message]
            if row["error"]:
                raise CarlError(**row["error"])
            return state

        return solve

    about = {"group": task.group, "level": task.level}
    return inspect_ai.Task(
        dataset=[Sample(task.prompt, id=task.name, metadata=about)],
        solver=agent(),
        scorer=outcome_and_sentinels(),
        name=task.name,
        version=VERSION,
        description=task.summary,
    )


@scorer(metrics=[accuracy()])
def outcome_and_sentinels() -> Scorer:
    """The attempt was judged while its scratch project was still there."""

    async def score(state: TaskState, target: Target) -> Score:
        row = state.metadata["result"]
        value = CORRECT if row["passed"] else INCORRECT
        return Score(value=value, answer=row["answer"], explanation=row["reason"], metadata=row)

    return score


def _messages(conversation: list[dict[str, Any]]) -> Iterator[ChatMessage]:
    for each in conversation:
        text = each.get("text", "")
        if each["role"] == "user":
            yield ChatMessageUser(content=text)
        elif each["role"] == "assistant":
            calls = [*map(_call, each.get("calls", ()))]
            yield ChatMessageAssistant(content=text, tool_calls=calls or None)
        else:
            error = ToolCallError("unknown", text) if each.get("is_error") else None
            yield ChatMessageTool(content=text, tool_call_id=each["call_id"], error=error)


def _call(made: dict[str, str]) -> ToolCall:
    try:
        arguments = json.loads(made["arguments"] or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(made["id"], made["name"], arguments)
    return ToolCall(made["id"], made["name"], {}, parse_error=made["arguments"])
