"""Two models' scores on the same rows, as the comparison that results show."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from carl_core.comparison import Comparison, compare, default_margin

Pairs = Sequence[tuple[float, float]]


def scored_by_both(baseline: Sequence[float | None], candidate: Sequence[float | None]) -> Pairs:
    both = zip(baseline, candidate, strict=True)
    return [(before, after) for before, after in both if before is not None and after is not None]


def describe(
    pairs: Pairs, *, higher_is_better: bool, min_gain: float = 0, margin: float | None = None
) -> dict[str, Any]:
    """The fields of a `Comparison`, and what a reader needs beside them."""
    sign = 1 if higher_is_better else -1
    described: dict[str, Any] = {each.name: None for each in fields(Comparison)} | {
        "n": 0,
        "verdict": "inconclusive",
        "no_worse": False,
        "margin": margin,
        "higher_is_better": higher_is_better,
        "pass_fail": bool(pairs) and {score for pair in pairs for score in pair} <= {0, 1},
        "improved": sum(sign * (after - before) > 0 for before, after in pairs),
        "worsened": sum(sign * (after - before) < 0 for before, after in pairs),
    }
    if not pairs:
        return described
    found = compare(*zip(*pairs, strict=True), higher_is_better=higher_is_better, min_gain=min_gain)
    if margin is None:
        margin = default_margin(found.baseline, higher_is_better=higher_is_better)
    return described | asdict(found) | {"no_worse": found.no_worse(margin), "margin": margin}
