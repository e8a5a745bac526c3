"""A training run as numbers, whoever logged it."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from statistics import fmean


@dataclass
class Curve:
    """Finite values, by rising step. Arrays keep a log of a million lines small."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    broken: list[int] = field(default_factory=list)
    """The steps at which it was NaN or infinite."""

    def __len__(self) -> int:
        return len(self.values)

    def first(self, count: int) -> float:
        return fmean(self.values[:count])

    def last(self, count: int) -> float:
        return fmean(self.values[-count:])

    def up_to(self, step: int) -> "array[float]":
        return self.values[: bisect_left(self.steps, step + 1)]

    def broken_since(self) -> list[int]:
        """Those after the last finite value."""
        return [step for step in self.broken if not self.steps or step > self.steps[-1]]


@dataclass
class Stage:
    name: str | None
    curves: dict[str, Curve]
    first_step: int
    last_step: int
    best_reward: float | None = None
    dev_rows: int | None = None
    """Behind each `eval_score`, where that is a share of them."""
    kept_step: int | None = None
    """The step whose weights the trainer went back to."""
    trapped: bool = False

    def __getitem__(self, metric: str) -> Curve:
        return self.curves.get(metric, Curve())

    @property
    def is_rl(self) -> bool:
        return any(name in self.curves for name in ("reward", "tied", "reward_std"))

    @property
    def measure(self) -> str:
        """What shows whether it learns."""
        return "reward" if self.is_rl else "loss"


@dataclass
class History:
    kind: str
    name: str
    stages: list[Stage]
    status: str | None = None
    """None where the source doesn't say whether its training goes on."""
    total_steps: int | None = None
    run_id: str | None = None
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed in reading it."""
    diverged: str | None = None
    """Why our own trainer stopped, if it did so for a NaN."""
    cut_short: str | None = None
    """How one of our runs ended, if neither its curves nor its owner ended it."""
    held_out: dict[str, object] | None = None
