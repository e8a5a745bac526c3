"""What can be said of GRPO's groups when their tokens came without entropies."""

from collections.abc import Sequence
from typing import Any

from carl.engine.types import Completion
from carl.train.groups import Group, of_replies
from carl.train.health import Health
from carl_core.coherence import diversity

Scores = Sequence[Sequence[float | None]]


def measure(groups: Sequence[Sequence[Completion]], scores: Scores) -> dict[str, Any]:
    whole = [
        Group(replies, (), diversity([reply.tokens for reply in replies]), rewards)
        for replies, rewards in zip(groups, scores, strict=True)
    ]
    return of_replies(whole) | {"phi": None, "entropy": None}


def watch(
    health: Health, metrics: dict[str, Any], scores: Scores, best: float | None
) -> tuple[str, str] | None:
    """Warns of tied groups. The coherence trap is told by phi, so it is never found."""
    health.note_rewards([score for group in scores for score in group if score is not None])
    signs = {key: metrics[key] or 0.0 for key in ("phi", "tied", "diversity", "reward")}
    missing = metrics["missing_rewards"] / sum(map(len, scores))
    return health.observe(signs | {"missing": missing}, best)
