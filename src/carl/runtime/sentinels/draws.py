"""How a run's test rows were chosen. For a sweep's, that was when the sweep locked them."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from carl.runtime import trace
from carl.runtime.runs import EVALUATION, Run

LOCK = "research.sweep.lock"
"""The step, within a sweep's creation, whose output is a `Draw`."""
OVERLAP = re.compile(r"Dropped test rows .*?(\d+) for a prompt that is also in the training data")
"""A run stores no reasons for its drops but this warning. The seeded sample holds its wording."""


@dataclass(frozen=True)
class Draw:
    eval: str | None
    eval_fraction: float | None
    """None unless the rows were split from the training file."""
    test: dict[str, Any]
    train: dict[str, Any]
    """Both as a run's surface record describes them."""
    overlap: int
    """How many test rows were left out for being in the training data."""
    scorer: str
    time: float
    by_agent: bool = True

    @property
    def ids(self) -> dict[str, str] | None:
        return self.test.get("ids")

    @property
    def was_split(self) -> bool:
        return bool(self.test["path"] == self.train.get("path"))


def of_run(run: Run) -> Draw:
    record, config, data = run.read(), run.config(), run.surface()["data"]
    rows = config["data"]["eval"]
    overlaps = (OVERLAP.match(warning["message"]) for warning in record["warnings"])
    return Draw(
        rows,
        None if rows or record["method"] == EVALUATION else config["data"]["eval_fraction"],
        data["test"],
        data.get("train", {}),
        sum(int(each[1]) for each in overlaps if each),
        config["eval"]["scorer"],
        datetime.fromisoformat(record["created_at"]).timestamp(),
    )


def locked() -> list[Draw]:
    """Whoever took them: the steps are out of an agent's reach, as a sweep's files are not."""
    return [
        Draw(**step.output, time=step.time, by_agent=step.actor.startswith("agent:"))
        for step in trace.steps(action=LOCK, outcome="ok")
        if step.output
    ]
