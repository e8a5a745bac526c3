"""Task rewards, and the advantages that they give within a group."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from carl.evals.environments.environment import HINT, Environment
from carl.evals.scorers import Attempt, Scorer
from carl.evals.user_scorer import UserScorer, describe_failure
from carl_core.errors import CarlError


class Rewards:
    def __init__(self, scorers: Sequence[Scorer], weights: Sequence[float] | None) -> None:
        self._parts = list(zip(scorers, weights or [1.0] * len(scorers), strict=True))

    @property
    def best(self) -> float | None:
        """The highest possible total, if every scorer's is known."""
        if any(scorer.best is None for scorer, _ in self._parts):
            return None
        return sum(max(0, weight * (scorer.best or 0)) for scorer, weight in self._parts)

    def __call__(
        self, attempts: Sequence[Attempt], step: int
    ) -> tuple[list[float | None], dict[str, float]]:
        """Each attempt's total, None if no scorer gave it a number; and each scorer's mean."""
        parts: list[list[float]] = [[] for _ in attempts]
        means = {}
        for scorer, weight in self._parts:
            scores = scorer(attempts, step)
            for attempt, score in zip(attempts, scores, strict=True):
                if score.error:
                    raise _failed(scorer, attempt, score.error) from score.error
            for part, score in zip(parts, scores, strict=True):
                part += [] if score.value is None else [weight * score.value]
            if values := [score.value for score in scores if score.value is not None]:
                means[scorer.name] = fmean(values)
            if isinstance(scorer, UserScorer):
                means |= {f"{scorer.name}/{key}": value for key, value in scorer.logged.items()}
        return [math.fsum(part) if part else None for part in parts], means


def _failed(scorer: Scorer, attempt: Attempt, error: Exception) -> CarlError:
    # A function fails for its whole batch, and an episode for its own row.
    where = f" on the row of line {attempt.row.line}" * isinstance(scorer, Environment)
    return CarlError(
        "carl.train.reward_failed",
        f"The reward {scorer.name} failed{where}: {describe_failure(error, scorer.name)}",
        _how_to_mend(scorer),
    )


def _how_to_mend(scorer: Scorer) -> str:
    if isinstance(scorer, UserScorer):
        return (
            "It takes (prompts, completions, **columns) and returns a number, or None, "
            "for each completion."
        )
    return HINT if isinstance(scorer, Environment) else "Mend the cause, or use another reward."


def is_tied(rewards: Sequence[float | None]) -> bool:
    known = [reward for reward in rewards if reward is not None]
    return not known or math.isclose(min(known), max(known), rel_tol=1e-9, abs_tol=1e-12)


def advantages(rewards: Sequence[float | None], *, scale: bool = False) -> list[float]:
    """Reward minus the group's mean. A missing reward, and any in a tied group, gives exactly 0."""
    if is_tied(rewards):
        return [0.0] * len(rewards)
    known = [reward for reward in rewards if reward is not None]
    mean, unit = fmean(known), stdev(known) + 1e-4 if scale else 1.0
    return [0.0 if reward is None else (reward - mean) / unit for reward in rewards]
