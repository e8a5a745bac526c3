"""Watching GRPO for the ways in which it stops learning."""

from dataclasses import dataclass, field
from statistics import fmean

from carl_core.errors import CarlError

WINDOW = 5
HIGH_PHI = 0.8
MOSTLY_TIED = 0.9
LOW_DIVERSITY = 0.2
WELL_SHORT = 0.7
"""Of the way from the worst reward to the best."""
TIED_STEPS = 8

TRAP = "carl.train.coherence_trap"
TRAP_ADVICE = (
    "Try a lower training.learning_rate, an SFT stage first (--method cascade), a higher "
    "training.temperature, or training.kl: 0.05."
)


@dataclass
class Health:
    recent: list[dict[str, float]] = field(default_factory=list)
    lowest: float | None = None
    highest: float | None = None
    trapped_steps: int = 0
    tied_steps: int = 0

    def note_rewards(self, rewards: list[float]) -> None:
        seen = rewards + [value for value in (self.lowest, self.highest) if value is not None]
        self.lowest, self.highest = min(seen, default=None), max(seen, default=None)

    def check_missing(self, share: float) -> None:
        shares = [*(step["missing"] for step in self.recent), share][-3:]
        if fmean(shares) > 0.5 and (len(shares) == 3 or share == 1):
            raise CarlError(
                "carl.train.rewards_missing",
                f"{fmean(shares):.0%} of the latest rewards were None or NaN.",
                "Have the reward return a number, such as 0, for a completion that it can't read.",
            )

    def observe(self, step: dict[str, float], best: float | None) -> tuple[str, str] | None:
        """Take a step's phi, tied, diversity, reward and missing. Returns a warning, if one is due.

        `best` is the highest possible reward; if that is unknown, the highest seen stands in.
        """
        self.recent = [*self.recent, step][-WINDOW:]
        self.tied_steps = self.tied_steps + 1 if step["tied"] == 1 else 0
        mean = {key: fmean(each[key] for each in self.recent) for key in step}
        short = self._is_short(mean["reward"], best)
        trapped = (
            len(self.recent) == WINDOW
            and mean["phi"] >= HIGH_PHI
            and mean["tied"] >= MOSTLY_TIED
            and mean["diversity"] <= LOW_DIVERSITY
            and short
        )
        self.trapped_steps = self.trapped_steps + 1 if trapped else 0
        if trapped:
            return TRAP, (
                f"Coherence trap: the model is sure of itself (phi {mean['phi']:.2f}) and gives "
                f"near-identical completions, but its reward is only {mean['reward']:.2f}. With no "
                f"spread within a group, there is nothing to learn from. {TRAP_ADVICE}"
            )
        if self.tied_steps >= TIED_STEPS:
            advice = (
                "Try an SFT stage first, a reward with partial credit, or a larger group_size."
                if short
                else "If the task is solved, stop or add harder rows; if not, check the reward."
            )
            return "carl.train.tied_groups", (
                f"For {self.tied_steps} steps, every completion in a group got the same reward "
                f"(mean {mean['reward']:.2f}), so the task teaches the model nothing. {advice}"
            )
        return None

    def _is_short(self, reward: float, best: float | None) -> bool:
        worst = min(0.0, self.lowest or 0.0)
        top = best if best is not None else self.highest or 0.0
        # A reward that has never moved off its floor is taken to have a higher value somewhere.
        return top <= worst or reward < worst + WELL_SHORT * (top - worst)
