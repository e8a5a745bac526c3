"""From a scorer's name to the scorer, and to what it takes to use it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from carl.evals.scorers import CODE, JUDGE, Scorer
from carl.evals.user_scorer import load_scorer, split_reference
from carl.runtime import uses
from carl.runtime.operation import Context, Use

if TYPE_CHECKING:
    from carl.evals.judging.settings import Judge


@dataclass(frozen=True)
class Means:
    """What some scorers need besides their name."""

    context: Context
    pattern: str | None = None
    judge: "Judge | None" = None


def make_scorer(name: str, means: Means) -> Scorer:
    if name == JUDGE:
        from carl.evals.judging import panel

        return panel.make(means)
    if name == CODE:
        from carl.evals.coding.scorer import CodeScorer

        return CodeScorer(means.context)
    return load_scorer(name, means.pattern)


def scorer_uses(name: str, means: Means) -> Iterator[Use]:
    """For an operation to declare. A file in `name` has its absolute path."""
    if name == JUDGE:
        from carl.evals.judging import panel

        yield from panel.uses(means)
    elif name == CODE:
        from carl.evals.coding import scorer

        yield from scorer.uses(means.context)
    elif reference := split_reference(name):
        yield from uses.running(reference[0])
