"""Watching GRPO for the ways in which it stops learning."""

from dataclasses import dataclass, field
from statistics import fmean

from carl_core.errors import CarlError
from carl_core.trap import TIED_STEPS, TRAP_ADVICE, WINDOW, is_short, is_uniform
from carl_core.trap import TRAP as TRAP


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
        uniform = is_uniform(mean["phi"], mean["tied"], mean["diversity"])
        trapped = len(self.recent) == WINDOW and uniform and short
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
        top = best if best is not None else self.highest or 0.0
        return is_short(reward, self.lowest or 0.0, top)
