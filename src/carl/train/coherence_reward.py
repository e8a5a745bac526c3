"""Coherence as a reward: a small bonus beside the task's, ramped in once training is under way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import quantiles

from carl.train.resonants import store
from carl.train.rewards import is_tied
from carl.train.schema import Coherence
from carl_core.coherence import PHASE_WEIGHTS, STATIC_WEIGHTS, Phase, Trace, phase_of
from carl_core.eml import Head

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
        size = self.ramp * self._unit(rewards, best)
        # Right answers get full marks for diversity, so that agreeing on one costs nothing.
        right = best if is_tied(rewards) else max(r for r in rewards if r is not None)
        bonuses: list[float | None] = []
        for trace, diversity, reward in zip(traces, diversities, rewards, strict=True):
            if reward is None:
                bonuses.append(None)
                continue
            variety = 1.0 if right is not None and reward >= right else diversity
            bonus = self.settings.weight * self._coherence(trace)
            bonuses.append(size * (bonus + self.settings.diversity * variety))
        return bonuses

    @cached_property
    def _head(self) -> Head | None:
        if self.settings.kind != "eml":
            return None
        assert self.settings.resonant, "The plan pins it."
        return store.find(self.settings.resonant).head

    def _coherence(self, trace: Trace) -> float:
        """From 0 to 1."""
        if self._head:
            return self._head.share((trace.multiscale, trace.cloud, trace.discontinuity))
        phase = self.state.phase if self.settings.kind == "phase_adaptive" else None
        return trace.composite(PHASE_WEIGHTS[phase] if phase else STATIC_WEIGHTS)

    def _unit(self, rewards: Sequence[float | None], best: float | None) -> float:
        """A head may swing from 0 to 1 within a group, so its bonus shrinks with small rewards.

        It never grows with large ones, whose advantages `scale_rewards` may bring down to about 1.
        """
        known = [reward for reward in rewards if reward is not None]
        if not self._head or not known:
            return 1.0
        if not is_tied(known):
            return min(1.0, max(known) - min(known))
        return min(1.0, self._head.span, max(abs(known[0]), abs(best or 0)) or 1.0)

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
