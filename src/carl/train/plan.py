"""What a run will do: its resolved config, its rows, and how they are scored."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.evals.environments.environment import Environment
from carl.evals.exam import Exam, describe_rows
from carl.evals.scorers import Scorer
from carl.runtime.validation import invalid
from carl.train import defaults, sets
from carl.train.backends import Backend, finding
from carl.train.rewarding import rewards_of
from carl.train.schema import Config, Stage
from carl_core.hashing import hash_file


@dataclass
class Plan:
    config: Config
    """Resolved: planning it again gives the same plan."""
    stages: list[Stage]
    sets: dict[str, Dataset]
    """`train`; and, where the run has them, `mix`, `bad`, `test`, `dev`, `retain`, a stage's."""
    scorers: dict[str, Scorer]
    encoder: Encoder
    exams: dict[str, Exam] = field(default_factory=dict)
    """How each held-out set is scored."""
    warnings: list[dict[str, str]] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        """A new one each time, so that no run's model outlives it in a plan."""
        return finding.find(self.config.training.backend)

    def rows(self, stage: Stage) -> list[Row]:
        return self._rows[next(at for at, each in enumerate(self.stages) if each is stage)]

    @cached_property
    def _rows(self) -> list[list[Row]]:
        """Every step asks, so the mix is joined on once: after the rows have been fitted."""
        return [sets.rows_for(stage, self.stages, self.sets) for stage in self.stages]

    def environment(self, stage: Stage) -> Environment | None:
        return environment_of(stage, self.scorers)

    def steps(self, stage: Stage) -> int:
        return defaults.steps_of(stage, len(self.rows(stage)))

    @property
    def retain_margin(self) -> float | None:
        settings, retain = self.config.eval, self.config.eval.retain
        return settings.retain_margin(same_scorer=bool(retain and retain.scorer == settings.scorer))

    @property
    def total_steps(self) -> int:
        return sum(map(self.steps, self.stages))

    def describe_data(self) -> dict[str, Any]:
        data = self.config.data
        described = {name: describe_rows(dataset) for name, dataset in self.sets.items()}
        if data.eval_ids:
            digest = hash_file(Path(data.eval_ids))
            described["test"]["ids"] = {"path": data.eval_ids, "sha256": digest}
        for name, dataset in self.sets.items():
            if count := dataset.model_written:
                described[name]["model_written"] = count
        shares = dict.fromkeys(["train", "bad"], data.train_fraction)
        for name, share in (shares | {"mix": data.mix.share if data.mix else None}).items():
            if share and name in self.sets:
                # No prompt that hashes lower was trained on.
                keys = (row.prompt_key for row in self.sets[name].rows)
                described[name]["lowest_prompt_key"] = min(keys, default="")
        return described


def environment_of(stage: Stage, scorers: dict[str, Scorer]) -> Environment | None:
    found = [it for name in rewards_of([stage]) if isinstance(it := scorers[name], Environment)]
    if len(found) > 1:
        raise invalid(
            f"{' and '.join(each.name for each in found)} are both environments.",
            "A stage plays one. Give the other a stage of its own.",
        )
    return next(iter(found), None)
