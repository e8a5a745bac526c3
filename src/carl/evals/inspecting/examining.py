"""Putting a task to one model after another."""

import gc
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalLog, read_eval_log, write_eval_log
from inspect_ai.model import Model

from carl.engine.opening import open_chat, open_policy
from carl.evals.evaluate import Result, mean_score
from carl.evals.inspecting import scores
from carl.evals.inspecting.batching import Batcher
from carl.evals.inspecting.provider import Provider, Served, new_model
from carl.evals.inspecting.quiet import contained, run_tasks
from carl.evals.inspecting.request import Request
from carl.evals.inspecting.scores import Column
from carl.evals.inspecting.sitting import Sitting
from carl.evals.inspecting.tasks import LONGEST_FAULT, describe_fault
from carl.runtime.journal import Journal
from carl.runtime.models import ModelSource
from carl_core.errors import CarlError, Interrupted
from carl_core.redaction import excerpt, mask, mask_all

LOGS = "inspect"
MOST_WARNINGS = 5


@dataclass(frozen=True)
class Marked:
    """What is kept of a pass once its weights are let go."""

    sitting: Sitting
    column: Column
    results: list[Result]
    max_new_tokens: int
    model_graded: bool
    graded_itself: bool
    engine: dict[str, Any]


@dataclass
class Examiner:
    request: Request
    task: Task
    samples: Mapping[str, Sample]
    model: Model
    provider: Provider
    journal: Journal
    grader: tuple[Model, Served] | None = None
    warnings: int = 0

    def seat_grader(self, source: ModelSource) -> None:
        with contained(self.pass_on):
            model, provider = new_model(source.name)
        provider.serve(served := self._open(source, source.system_prompt, reports=False))
        self.grader = model, served

    def examine(self, source: ModelSource, side: str, wanted: str | None) -> Marked:
        # The model before this one has cycles, and both may not fit.
        gc.collect()
        self.provider.serve(served := self._open(source, self.request.system_prompt))
        try:
            sitting = Sitting(self.task, self.samples, self._run(served, side))
        finally:
            self.provider.serve(None)
            served.batcher.closed = True
        column = scores.choose(wanted, sitting.columns)
        results = list(sitting.results(column, served))
        if mean_score(results) is None:
            cause = next((each.error for each in results if each.error), "no scorer gave one")
            raise CarlError(
                "carl.eval.no_scores",
                f"No sample got a score with {source.name} ({cause}).",
                f"Check the task's solver and scorer. Inspect's log is {sitting.log.location}.",
            )
        if all(result.completion is None for result in results):
            raise CarlError(
                "carl.inspect.model_unused",
                f"The task's solver never asked {source.name}, so its scores say nothing of it.",
                "Have the solver call generate(), or get_model() with no name.",
            )
        self._caution(served, sitting.epochs)
        gradings = {*sitting.gradings(column)}
        graded = bool(gradings), not gradings.isdisjoint(served.replies)
        engine = served.batcher.policy.describe()
        return Marked(sitting, column, results, max(served.limits), *graded, engine)

    def pass_on(self, message: str) -> None:
        self.warnings += 1
        if self.warnings <= MOST_WARNINGS:
            self.journal.warn("carl.inspect.said", f"Inspect: {excerpt(message, LONGEST_FAULT)}")

    def _open(
        self, source: ModelSource, system_prompt: str | None, *, reports: bool = True
    ) -> Served:
        self._poll()
        self.journal.say("activity", f"Loading {source.name}")
        chat = open_chat(source)
        total = len(self.samples) * (self.request.options.get("epochs") or self.task.epochs or 1)

        def report(batch: int) -> None:
            if reports:
                done = f"{len(served.answered)}/{total} samples have a reply"
                self.journal.say("activity", f"Evaluating {source.name}: {done}", batch=batch)

        policy = open_policy(source, chat, self.request.device)
        served = Served(source.name, Batcher(policy, chat, report), system_prompt)
        return served

    def _poll(self) -> None:
        if self.journal.stop_requested():
            raise Interrupted
        for served in (self.provider.served, self.grader and self.grader[1]):
            if served and served.batcher.fault:
                raise served.batcher.fault

    def _run(self, served: Served, side: str) -> EvalLog:
        folder = self.journal.run.path / LOGS / side
        hint = "Mend the task. --debug shows the traceback."
        try:
            logs = run_tasks(
                self.task,
                log_dir=folder,
                poll=self._poll,
                warn=self.pass_on,
                model=self.model,
                model_roles={"grader": self.grader[0]} if self.grader else None,
                # A sample that fails has no score, and the others go on.
                fail_on_error=False,
                max_connections=served.batcher.connections,
                **self.request.options,
            )
        except CarlError:
            raise
        except (Exception, SystemExit) as error:
            fault = f"Inspect can't run the task: {describe_fault(error, self.request.spec)}"
            raise CarlError("carl.inspect.failed", fault, hint) from error
        finally:
            _mask_logs(folder)
        self._poll()
        if (log := logs[0]).status != "success":
            cause = excerpt(log.error.message if log.error else log.status, LONGEST_FAULT)
            hint = f"Mend the task. The traceback is in {log.location}."
            raise CarlError("carl.inspect.failed", f"The task failed: {cause}", hint)
        # Inspect reads the samples from its file when they are first asked for.
        with contained(self.pass_on):
            return read_eval_log(log.location, resolve_attachments=True)

    def _caution(self, served: Served, epochs: int) -> None:
        if ignored := served.ignored | (self.grader[1].ignored if self.grader else set()):
            message = (
                f"The engine ignores these of the task's settings: {', '.join(sorted(ignored))}."
            )
            self.journal.warn("carl.inspect.ignored", message)
        if epochs > 1 and served.temperatures == {0}:
            self.journal.warn(
                "carl.inspect.same_epochs",
                f"At temperature 0, the same prompt gets the same reply in all {epochs} epochs. "
                "Pass --temperature 1 to sample.",
            )


def _mask_logs(folder: Path) -> None:
    """A task's arguments, a tool's output or a traceback may hold a key."""
    with contained():
        for file in folder.glob("*.eval"):
            text = read_eval_log(file).model_dump_json(exclude_none=True)
            if mask(text) != text:
                write_eval_log(EvalLog.model_validate(mask_all(json.loads(text))), file)
