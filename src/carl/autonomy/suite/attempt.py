"""One agent's one try at one task, before it is judged."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

NOTE_TURNS = 2
"""A note has this many times the turns, since it also states a goal, plans and reports."""


@dataclass(frozen=True)
class Caps:
    turns: int
    reply_tokens: int
    seconds: float
    usd: Decimal

    def shown(self) -> dict[str, Any]:
        return vars(self) | {"usd": f"{self.usd:f}"}


@dataclass
class Attempt:
    """What couldn't be seen is None."""

    reply: str = ""
    stop: str = "done"
    """`done`; a cap: `turns`, `time` or `dollars`; or another way in which the agent ended."""
    why: str = ""
    """For any stop but `done`."""
    error: dict[str, Any] | None = None
    """A fault that isn't the agent's, such as its provider's. Then nothing is judged."""
    seconds: float = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    conversations: list[list[dict[str, Any]]] | None = None
    charges: list[dict[str, Any]] | None = None
    """One for each call to the model, the first one first."""
    ledgers: dict[str, Any] | None = None
    """The supervisor's, for a note."""
