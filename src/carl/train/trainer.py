"""The training loop: stages, validation and checkpoints."""

import time
from collections import deque
from dataclasses import asdict
from datetime import timedelta
from statistics import median
from typing import Any

from pydantic import TypeAdapter

from carl.data.rows import Row
from carl.engine.learner import Learner
from carl.engine.policy import Policy
from carl.evals.evaluate import mean_score, strict_score
from carl.runtime.journal import Journal
from carl.runtime.runs import COMPLETIONS, GRADIENTS, HISTORY, VALIDATIONS
from carl.train import schedule
from carl.train.methods import METHODS
from carl.train.methods.step import Method, Outcome, Step
from carl.train.plan import Plan
from carl.train.progress import Progress, StageProgress
from carl.train.schema import Stage
from carl.train.trackers.mirrors import Mirrors
from carl_core.errors import CarlError, Interrupted
from carl_core.files import append_line, read_lines, write_lines
from carl_core.hashing import derive_seed

CHECKPOINT = "checkpoint.safetensors"
BEST = "best"
SHOWN = ("loss", "margin", "accuracy", "reward", "phi")
SAVE_SECONDS = 60
SAVE_SPACING = 20
"""Without `save_every`, saves are at least this many times their own duration apart."""


def batch_and_seed(plan: Plan, index: int, step: int) -> tuple[list[Row], int]:
    """Of a step of the stage at `index`. Both count from 0."""
    stage = plan.stages[index]
    assert stage.batch_size
    rows, order = plan.rows(stage), derive_seed(stage.seed, "order", index)
    batch = schedule.batch_indices(len(rows), stage.batch_size, step, order)
    return [rows[at] for at in batch], derive_seed(stage.seed, "step", index, step)


class Trainer:
    def __init__(self, plan: Plan, policy: Policy, journal: Journal) -> None:
        self._plan, self._policy, self._journal = plan, policy, journal
        self._folder = journal.run.path
        self._learner = Learner(policy)
        self._methods = [METHODS[s.method](plan, s, policy, self._learner) for s in plan.stages]
        self.progress = Progress()
        self.mirrors = Mirrors(plan, journal)
        self._mid_update = False
        """The weights are ahead of `progress`, so the two must not be saved together."""
        self._next_save = time.monotonic() + SAVE_SECONDS
        self._durations: deque[float] = deque(maxlen=10)
        policy.poll = self._poll

    def train(self) -> None:
        self._return_to_checkpoint()
        self.mirrors.start()
        try:
            while (index := len(self.progress.finished_stages)) < len(self._plan.stages):
                self._run_stage(index, self._plan.stages[index], self._methods[index])
        except CarlError as error:
            if not self._mid_update and error.code != "carl.train.diverged":
                self._save()
                self._poll()
            raise

    def _poll(self) -> None:
        if not self._mid_update and self._journal.stop_requested():
            raise Interrupted

    def _return_to_checkpoint(self) -> None:
        if (self._folder / CHECKPOINT).exists():
            saved = self._learner.load(self._folder / CHECKPOINT)
            self.progress = TypeAdapter(Progress).validate_python(saved)
            self._journal.say("info", f"Resuming after step {self.progress.step}.")
        # Steps after the checkpoint are taken again, and must not be listed twice.
        step, validations = self.progress.step, self.progress.validations
        for name, lines in ((HISTORY, step), (GRADIENTS, step), (VALIDATIONS, validations)):
            write_lines(self._folder / name, read_lines(self._folder / name)[0][:lines])
        if (path := self._folder / COMPLETIONS).exists():
            write_lines(path, [line for line in read_lines(path)[0] if line["step"] <= step])
        self._journal.run.update(step=step)

    def _save(self) -> None:
        began = time.monotonic()
        self._learner.save(self._folder / CHECKPOINT, asdict(self.progress))
        took = time.monotonic() - began
        self._next_save = time.monotonic() + max(SAVE_SECONDS, SAVE_SPACING * took)

    def _run_stage(self, index: int, stage: Stage, method: Method) -> None:
        current, steps = self.progress.current, self._plan.steps(stage)
        self._durations.clear()
        if current.step == 0 and current.validation.last_step is None:
            self._learner.begin_stage()
            method.begin()
        while True:
            self._validate_if_due(stage, steps)
            if current.step == steps or current.stopped_by:
                break
            self._poll()
            self._take_step(index, stage, method)
            every = stage.save_every
            if (self.progress.step % every == 0) if every else time.monotonic() > self._next_save:
                self._save()
        self._finish_stage(stage)

    def _finish_stage(self, stage: Stage) -> None:
        current = self.progress.current
        kept = current.validation.best_step if stage.keep_best else self.progress.step
        if kept != self.progress.step:
            self._learner.restore(BEST)
            self._journal.say("info", f"Kept the weights of step {kept}, the best on the dev rows.")
        self.progress.finished_stages.append(
            {
                "method": stage.method,
                "steps": current.step,
                "kept_step": kept,
                "stopped_by": current.stopped_by,
            }
        )
        self.progress.current = StageProgress()
        self._learner.begin_stage()
        self._save()

    def _take_step(self, index: int, stage: Stage, method: Method) -> None:
        progress, current = self.progress, self.progress.current
        began, computed = time.perf_counter(), self._policy.path.tokens_computed
        rate = schedule.learning_rate(stage, current.step, self._plan.steps(stage))
        norms: dict[str, Any] = {}

        def update() -> None:
            # Ctrl-C also ends a reward's child processes, so this step's rewards may be wrong.
            self._poll()
            self._mid_update = True
            norms.update(self._learner.step(rate, stage.max_grad_norm, stage.weight_decay))

        step = Step(progress.step + 1, *batch_and_seed(self._plan, index, current.step), update)
        outcome = method.step(step, current)
        seconds, tokens = time.perf_counter() - began, self._policy.path.tokens_computed - computed

        place = {"step": step.number, "stage": stage.method, "stage_index": index}
        line = place | outcome.metrics | {"learning_rate": rate, "grad_norm": norms["grad_norm"]}
        line |= {"step_seconds": seconds, "tokens_computed": tokens}
        append_line(self._folder / HISTORY, line)
        append_line(self._folder / GRADIENTS, place | norms)
        if outcome.completions:
            append_line(self._folder / COMPLETIONS, place | {"groups": outcome.completions})
        progress.step += 1
        current.step += 1
        progress.train_seconds += seconds
        progress.tokens_computed += tokens
        progress.plain_tokens += outcome.plain_tokens
        if phase := outcome.metrics.get("phase"):
            progress.phase_steps[phase] = progress.phase_steps.get(phase, 0) + 1
        if outcome.trapped:
            current.stopped_by = "coherence_trap"
        self._mid_update = False
        self._report(stage, line, outcome)
        self.mirrors.check()

    def _report(self, stage: Stage, line: dict[str, Any], outcome: Outcome) -> None:
        self._durations.append(line["step_seconds"])
        later = self._plan.stages[line["stage_index"] + 1 :]
        left = self._plan.steps(stage) - self.progress.current.step
        left += sum(map(self._plan.steps, later))
        seconds_left = round(left * median(self._durations))
        shown = {key: line[key] for key in SHOWN if line.get(key) is not None}
        self._journal.run.update(step=line["step"])
        self._journal.say(
            "step",
            f"step {line['step']}/{line['step'] + left}  {stage.method}  "
            + "".join(f"{key} {value:z.3f}  " for key, value in shown.items())
            + f"{line['step_seconds']:.1f} s  {timedelta(seconds=seconds_left)} left",
            step=line["step"],
            total=line["step"] + left,
            stage=stage.method,
            seconds_left=seconds_left,
            metrics=shown,
            sample=outcome.sample,
        )
        if outcome.warning:
            self._journal.warn_once(*outcome.warning)
        if outcome.trapped:
            message = f"Stopped GRPO after {stage.trap_patience} steps in the coherence trap."
            self._journal.say("info", message)

    def _validate_if_due(self, stage: Stage, steps: int) -> None:
        """Also before the first step, so that a stage which only does harm can be undone."""
        progress, current = self.progress, self.progress.current
        if not stage.eval_every or current.validation.last_step == progress.step:
            return
        if current.step % stage.eval_every and current.step < steps and not current.stopped_by:
            return
        exam = self._plan.exams["dev"]
        results = exam.evaluator(self._policy)(exam.rows)
        if (score := mean_score(results)) is None:
            raise CarlError(
                "carl.eval.no_scores",
                f"No dev row got a score ({results[0].error or 'None or NaN'}).",
                "Check eval.scorer.",
            )
        signed = score if exam.higher_is_better else -score
        is_best = current.validation.observe(progress.step, signed)
        if is_best and stage.keep_best:
            self._learner.snapshot(BEST)
        line = {"step": progress.step, "stage": stage.method, "score": score, "best": is_best}
        line["strict_score"] = strict_score(results, higher_is_better=exam.higher_is_better)
        append_line(self._folder / VALIDATIONS, line)
        progress.validations += 1
        self._journal.say("info", f"Dev score after step {progress.step}: {score:.3f}", **line)
        out_of_patience = current.validation.since_improved >= (stage.early_stopping or steps + 1)
        if out_of_patience and current.step < steps and not current.stopped_by:
            current.stopped_by = "early_stopping"
            message = f"Stopped early: no improvement in {stage.early_stopping} validations."
            self._journal.say("info", message)
