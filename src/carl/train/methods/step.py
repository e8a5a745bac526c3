"""What a method is given for one step, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from carl.data.rows import Row
from carl.train.progress import StageProgress

REFERENCE = "reference"


@dataclass(frozen=True)
class Step:
    number: int
    rows: Sequence[Row]
    seed: int
    update: Callable[[], None]
    """Applies the gradient. Until it is called, the step can be abandoned and leaves no trace."""


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]
    plain_tokens: int
    """How many tokens would go through the model if nothing were shared or skipped."""
    sample: dict[str, Any] | None = None
    warning: tuple[str, str] | None = None
    trapped: bool = False
    completions: Sequence[Sequence[dict[str, float | None]]] = ()
    """By group: each one's reward, and the parts of its coherence."""


class Method(Protocol):
    def begin(self) -> None: ...

    def step(self, step: Step, progress: StageProgress) -> Outcome: ...
