"""GRPO's groups, and what a step's history says of them whoever trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from carl.engine.types import Completion
from carl.train.rewards import is_tied
from carl_core.coherence import Trace

PARTS = ("multiscale", "cloud", "discontinuity")


@dataclass(frozen=True)
class Group:
    """One prompt's completions."""

    completions: Sequence[Completion]
    traces: Sequence[Trace]
    """Empty if the trainer tells nothing of each token."""
    diversities: Sequence[float]
    rewards: Sequence[float | None]

    def facts(self) -> list[dict[str, float | None]]:
        return [
            {"reward": reward, **{part: round(getattr(trace, part), 6) for part in PARTS}}
            for reward, trace in zip(self.rewards, self.traces, strict=True)
        ]


def of_replies(groups: Sequence[Group]) -> dict[str, Any]:
    completions = [completion for group in groups for completion in group.completions]
    known = [reward for group in groups for reward in group.rewards if reward is not None]
    return {
        "reward": fmean(known) if known else None,
        "diversity": fmean(value for group in groups for value in group.diversities),
        "tied": fmean(is_tied(group.rewards) for group in groups),
        "missing_rewards": len(completions) - len(known),
        "completion_tokens": fmean(len(each.tokens) for each in completions),
        "stop_rate": fmean(each.stopped for each in completions),
    }


def of_traces(groups: Sequence[Group]) -> dict[str, Any]:
    traces = [trace for group in groups for trace in group.traces]
    means = ("phi", *PARTS, "kuramoto_r")
    return {
        **{part: fmean(getattr(trace, part) for trace in traces) for part in means},
        "coherence": fmean(trace.composite() for trace in traces),
        "crystallizations": sum(trace.crystallizations for trace in traces),
    }


def mean_entropy(groups: Sequence[Group]) -> float:
    return fmean(value for group in groups for it in group.completions for value in it.entropies)
