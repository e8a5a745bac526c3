"""The candidates that no other beats in score, cost and length at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from carl.evals.pareto import unbeaten


@dataclass(frozen=True)
class Candidate:
    number: int
    """0 is the current text."""
    parent: int | None
    text: str
    score: float
    """The mean over the dev examples, on the scorer's own scale."""
    tokens: float
    """The mean of an example's, in and out."""
    length: int

    def merits(self, sign: int) -> tuple[float, float, int]:
        return sign * self.score, -self.tokens, -self.length


def frontier(candidates: Sequence[Candidate], sign: int) -> list[Candidate]:
    """Best score first; of two that score alike, the cheaper, and then the shorter."""
    kept = unbeaten(candidates, lambda each: each.merits(sign))
    return sorted(kept, key=lambda each: each.merits(sign), reverse=True)
