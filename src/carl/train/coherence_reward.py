"""Coherence as a reward: a small bonus beside the task's, ramped in once training is under way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import quantiles

from carl.train.rewards import is_tied
from carl.train.schema import Coherence
from carl_core.coherence import PHASE_WEIGHTS, STATIC_WEIGHTS, Phase, Trace, phase_of

RECENT_REWARDS = 5
RECENT_CRYSTALLIZATIONS = 10
ENOUGH = 3


@dataclass
class RampState:
    rewards: list[float] = field(default_factory=list)
    crystallizations: list[int] = field(default_factory=list)
    ramped_steps: int = 0
    phase: Phase | None = None
    """That of the previous step."""


@dataclass(frozen=True)
class CoherenceReward:
    settings: Coherence
    state: RampState

    @property
    def ramp(self) -> float:
        return min(1.0, self.state.ramped_steps / self.settings.ramp_steps)

    def bonuses(
        self,
        traces: Sequence[Trace],
        diversities: Sequence[float],
        rewards: Sequence[float | None],
        best: float | None,
    ) -> list[float | None]:
        """For one group. A completion with no task reward gets no bonus either."""
        adaptive = self.settings.kind == "phase_adaptive"
        phase = self.state.phase
        weights = PHASE_WEIGHTS[phase] if adaptive and phase else STATIC_WEIGHTS
        # Right answers get full marks for diversity, so that agreeing on one costs nothing.
        right = best if is_tied(rewards) else max(r for r in rewards if r is not None)
        bonuses: list[float | None] = []
        for trace, diversity, reward in zip(traces, diversities, rewards, strict=True):
            if reward is None:
                bonuses.append(None)
                continue
            variety = 1.0 if right is not None and reward >= right else diversity
            bonus = self.settings.weight * trace.composite(weights)
            bonuses.append(self.ramp * (bonus + self.settings.diversity * variety))
        return bonuses

    def observe(self, reward: float | None, crystallizations: int, kuramoto_r: float) -> None:
        """Take in a finished step. Its task reward is the mean, before any bonus."""
        state, settings = self.state, self.settings
        state.phase = phase_of(kuramoto_r, settings.liquid_from, settings.crystalline_from)
        if settings.kind == "none":
            return
        if not state.ramped_steps:
            state.rewards += [] if reward is None else [reward]
            recent = [*state.crystallizations, crystallizations]
            state.crystallizations = recent[-RECENT_CRYSTALLIZATIONS:]
        if state.ramped_steps or self._should_start():
            state.ramped_steps += 1

    def _should_start(self) -> bool:
        if self.settings.starts == "on_crystallization":
            return sum(self.state.crystallizations) >= ENOUGH
        rewards = self.state.rewards
        if len(rewards) < RECENT_REWARDS:
            return False
        bar = quantiles(rewards, n=5, method="inclusive")[2]
        # The tolerance is for interpolation, which can land a hair above equal neighbours.
        return bar > 0 and sum(r >= bar - 1e-12 for r in rewards[-RECENT_REWARDS:]) >= ENOUGH
