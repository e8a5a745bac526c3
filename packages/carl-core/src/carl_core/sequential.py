"""Is the new arm worse than the old? A test that may be looked at after every outcome.

Outcomes are gathered until each arm has one, and then a gambler bets on the old arm's mean
being the higher. Unless the new arm is worse, no such bet gains on average, so by Ville's
inequality the wealth ever reaches 1 / ALPHA with a chance of at most ALPHA. Nothing depends on
the arms' shares, and since a round's outcomes are close in time, a slow drift cancels out.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean

ALPHA = 0.05
STAKES = (0.05, 0.1, 0.2, 0.35, 0.55, 0.8)
"""Each is a share of the wealth. A small drop is found by a small one, so all are played."""


@dataclass
class Arm:
    n: int = 0
    total: float = 0

    @property
    def mean(self) -> float | None:
        return self.total / self.n if self.n else None


@dataclass
class Trial:
    """Outcomes are from 0 to 1, and independent: give one for each unit that was assigned."""

    old: Arm = field(default_factory=Arm)
    new: Arm = field(default_factory=Arm)
    open_old: Arm = field(default_factory=Arm)
    open_new: Arm = field(default_factory=Arm)
    log_wealth: list[float] = field(default_factory=lambda: [0.0] * len(STAKES))
    is_worse: bool = False
    """Once shown, it stays shown."""

    def add(self, score: float, *, is_new: bool) -> None:
        if not 0 <= score <= 1:
            raise ValueError(f"An outcome is from 0 to 1, not {score}.")
        for arm in (self.new, self.open_new) if is_new else (self.old, self.open_old):
            arm.n, arm.total = arm.n + 1, arm.total + score
        old, new = self.open_old.mean, self.open_new.mean
        if old is None or new is None:
            return
        self.open_old, self.open_new = Arm(), Arm()
        self.log_wealth = [
            wealth + math.log1p(stake * (old - new))
            for wealth, stake in zip(self.log_wealth, STAKES, strict=True)
        ]
        self.is_worse = self.is_worse or self.evidence >= 1 / ALPHA

    @property
    def evidence(self) -> float:
        """That the new arm is worse: an e-value, which begins at 1."""
        return fmean(math.exp(min(each, 700)) for each in self.log_wealth)
