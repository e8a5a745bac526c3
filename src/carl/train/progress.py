"""How far a run has come: all that a checkpoint holds besides tensors."""

from dataclasses import dataclass, field
from typing import Any

from carl.train.coherence_reward import RampState
from carl.train.health import Health


@dataclass
class Validation:
    last_step: int | None = None
    best: float | None = None
    """Signed so that higher is better."""
    best_step: int | None = None
    since_improved: int = 0

    def observe(self, step: int, score: float) -> bool:
        """Whether these weights are the best so far. Of equals, the later ones are."""
        self.last_step = step
        improved = self.best is None or score > self.best
        self.since_improved = 0 if improved else self.since_improved + 1
        if is_best := improved or score == self.best:
            self.best, self.best_step = score, step
        return is_best


@dataclass
class StageProgress:
    step: int = 0
    stopped_by: str | None = None
    validation: Validation = field(default_factory=Validation)
    ramp: RampState = field(default_factory=RampState)
    health: Health = field(default_factory=Health)


@dataclass
class Progress:
    step: int = 0
    current: StageProgress = field(default_factory=StageProgress)
    finished_stages: list[dict[str, Any]] = field(default_factory=list)
    validations: int = 0
    train_seconds: float = 0.0
    tokens_computed: int = 0
    plain_tokens: int = 0
    phase_steps: dict[str, int] = field(default_factory=dict)
