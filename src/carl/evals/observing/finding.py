"""What the rules say, and how they put numbers and advice into words."""

from dataclasses import dataclass
from typing import Literal

from carl.evals.observing.history import Curve
from carl_core import trap

Level = Literal["problem", "note", "ok"]

_ADVICE = {
    "collapse": (
        trap.TRAP_ADVICE,
        "Go back to an earlier checkpoint, and try a lower learning rate, SFT first, a higher "
        "temperature, or a KL penalty (TRL's beta).",
    ),
    "tied_groups": (
        "Try an SFT stage first, a reward with partial credit, or a larger training.group_size.",
        "Try SFT first, a reward with partial credit, or larger groups (TRL's num_generations).",
    ),
    "truncation": (
        "Raise training.max_new_tokens, or teach the model to stop with an SFT stage first.",
        "Raise the limit (TRL's max_completion_length), and check the end-of-turn token.",
    ),
    "divergence": (
        "Try a lower training.learning_rate, some training.warmup, or model.dtype: float32.",
        "Go back to an earlier checkpoint, and try a lower learning rate, gradient clipping, or "
        "bf16 or fp32 in place of fp16.",
    ),
    "overfitting": (
        "Set training.keep_best: true, train for fewer steps, or add rows.",
        "Use the checkpoint from there, train for fewer steps, or add rows.",
    ),
    "no_progress": (
        "Try a higher training.learning_rate.",
        "Check that the right weights are trainable, and try a higher learning rate.",
    ),
}
"""For one of our runs, and for someone else's."""


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    level: Level = "problem"
    advice: str | None = None
    """In place of the usual advice for its kind."""

    def message(self, *, ours: bool) -> str:
        usual = _ADVICE.get(self.kind, ("", ""))[not ours]
        return f"{self.evidence} {usual if self.advice is None else self.advice}".rstrip()


def number(value: float) -> str:
    return f"{value:z,.0f}" if 100 <= abs(value) < 1e6 else f"{value:z.3g}"


def lately(curve: Curve, least: int = trap.WINDOW) -> int:
    """How many of its last points say how things stand now."""
    return min(len(curve), max(least, min(20, len(curve) // 10)))


def span(curve: Curve, count: int) -> str:
    return f"steps {curve.steps[-count]} to {curve.steps[-1]}"
