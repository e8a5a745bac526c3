"""One stage, as CARL's answers to the letters that `carl_slime` sends. Its steps count from 0."""

import math
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from carl.runtime.manual import page
from carl.train import schedule
from carl.train.backends.job import Job
from carl.train.backends.slime import checkpoints
from carl.train.backends.slime.carl_slime import mail
from carl.train.backends.slime.scoring import Sampled, Scored, Scoring
from carl.train.trainer import SAVE_SECONDS, SAVE_SPACING
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt, mask

Content = TypeVar("Content", bound=BaseModel)
ACTION = "slime.rollout"
_LETTER = re.compile(r"(prompts|rewards|trained|saved)\.([0-9]{1,9})\.asked")
_OUR_NAMES = {
    "kl_loss": "kl",
    "pg_clipfrac": "clipped",
    "train_rollout_logprob_abs_diff": "sampler_gap",
}


class _Rollout(BaseModel):
    completions: list[Sampled]


class _Logged(BaseModel):
    metrics: dict[str, float]


def refusal(line: dict[str, Any]) -> None:
    if why := line.get("refused"):
        usual = f"{page('backends/slime.md')} names the commit of slime that is needed."
        raise InputError(
            "carl.backend.refused",
            f"The slime that is installed can't run this: {excerpt(mask(str(why)), 600)}.",
            excerpt(str(line.get("hint", usual)), 200),
        )


class Answering:
    def __init__(self, job: Job, scoring: Scoring, *, seeded: bool) -> None:
        self._job, self._scoring, self._seeded = job, scoring, seeded
        self._stage = job.plan.stages[job.stage_index]
        self._steps = job.plan.steps(self._stage)
        self._scored: dict[int, Scored] = {}
        self._began: float | None = None
        self._next_save = math.inf
        self._mail = job.scratch / mail.FOLDER.name
        if self._mail.exists():
            shutil.rmtree(self._mail)
        self._mail.mkdir()

    def hear(self, line: dict[str, Any]) -> None:
        refusal(line)
        if not (letter := _LETTER.fullmatch(str(line.get("letter")))):
            raise self._garbled("a letter of no known kind")
        subject, step = letter[1], int(letter[2])
        answers: dict[str, Callable[[int], dict[str, Any]]] = {
            "prompts": self._prompts,
            "rewards": self._rewards,
            "trained": self._trained,
            "saved": self._saved,
        }
        answer = answers[subject](step)
        (self._mail / letter[0]).unlink()
        mail.put(self._mail, f"{subject}.{step}.answered", answer)

    def _prompts(self, step: int) -> dict[str, Any]:
        if step != (due := self._job.progress.current.step + len(self._scored)):
            raise self._garbled(f"a call for step {step + 1}, when step {due + 1} was due")
        if self._began is None:
            self._began = time.monotonic()
            self._next_save = self._began + SAVE_SECONDS
        return {"requests": self._scoring.requests(step, seeded=self._seeded)}

    def _rewards(self, step: int) -> dict[str, Any]:
        journal = self._job.journal
        sampled = self._read(_Rollout, f"rewards.{step}.asked").completions
        place = {"run_id": journal.run.id, "stage_index": self._job.stage_index, "rollout": step}
        with journal.context.chain.step(ACTION, place | {"completions": len(sampled)}) as draft:
            scored = self._scored[step] = self._scoring.score(step, sampled)
            draft.output = scored.metrics
        return {"scores": scored.scores}

    def _trained(self, step: int) -> dict[str, Any]:
        job, stage, current = self._job, self._stage, self._job.progress.current
        if step != current.step or step not in self._scored or self._began is None:
            raise self._garbled(f"word of step {step + 1}, which had not been given rewards")
        scored, now = self._scored.pop(step), time.monotonic()
        metrics, seconds = self._logged(step) | scored.metrics, now - self._began
        job.record_step(metrics, seconds, completions=scored.completions, sample=scored.sample)
        self._began = now
        current = job.progress.current = replace(scored.state, step=step + 1)
        if scored.warning:
            job.journal.warn_once(*scored.warning)
        if current.health.trapped_steps >= (stage.trap_patience or math.inf):
            current.stopped_by = "coherence_trap"
            message = f"Stopped GRPO after {stage.trap_patience} steps in the coherence trap."
            job.journal.say("info", message)
        ends = bool(current.stopped_by) or job.journal.stop_requested()
        every = stage.save_every
        due = job.progress.step % every == 0 if every else now > self._next_save
        return {"save": due or ends or current.step == self._steps, "end": ends}

    def _saved(self, step: int) -> dict[str, Any]:
        checkpoints.keep(self._job)
        now = time.monotonic()
        self._next_save = now + max(SAVE_SECONDS, SAVE_SPACING * (now - (self._began or now)))
        self._began = now
        return {}

    def _logged(self, step: int) -> dict[str, Any]:
        """What slime's trainer said of the step."""
        found: dict[str, float] = {}
        if (name := f"metrics.{step}") in mail.names(self._mail):
            found = self._read(_Logged, name).metrics
            (self._mail / name).unlink()
        if "loss" not in found:
            message = "slime's log gave no loss for a step, so it is recorded as null."
            self._job.journal.warn_once("carl.backend.no_metrics", message)
        if not math.isfinite(found.get("loss", 0) + found.get("grad_norm", 0)):
            message = "The loss or its gradient is NaN or infinite."
            raise CarlError("carl.train.diverged", message, "Lower training.learning_rate.")
        self._check_rate(step + 1, found.get("lr-pg_0"))
        return {
            "loss": found.get("loss"),
            "learning_rate": schedule.learning_rate(self._stage, step, self._steps),
            # Megatron takes the norm only in order to clip.
            "grad_norm": found.get("grad_norm") if self._stage.max_grad_norm else None,
        } | {ours: found[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in found}

    def _check_rate(self, step: int, theirs: float | None) -> None:
        """slime logs the rate of the step to come."""
        if theirs is None or step == self._steps:
            return
        if not math.isclose(theirs, ours := schedule.learning_rate(self._stage, step, self._steps)):
            message = f"slime's learning rate is {theirs:g} where the schedule's is {ours:g}."
            message += " The history shows the schedule's."
            self._job.journal.warn_once("carl.backend.other_rate", message)

    def _read(self, kind: type[Content], name: str) -> Content:
        try:
            return kind.model_validate_json((self._mail / name).read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise self._garbled(f"{name} with a fault at '{where}': {first['msg']}") from error

    def _garbled(self, what: str) -> CarlError:
        message, hint = f"slime sent {what}.", f"What it printed is in {self._job.folder}."
        return CarlError("carl.backend.failed", excerpt(message, 400), hint)
