"""The benchmark's reward, which both trainers load."""

from typing import Any


def never_ties(completions: list[Any], **_: Any) -> list[float]:
    """Distinct within a group and never at its mean, so no completion skips the backward pass."""
    return [(index % 8) ** 2 / 49 for index in range(len(completions))]
