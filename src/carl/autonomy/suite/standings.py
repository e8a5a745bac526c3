"""Agents side by side: the Pareto front, and what a feature of the prompt is worth."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median_low

from carl.autonomy.suite import measures
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.measures import Row
from carl.evals import paired
from carl.evals.pareto import unbeaten

Rows = Mapping[str, Sequence[Row]]
"""By agent."""
PLACE = {"better": "earns_its_place", "worse": "does_harm", "inconclusive": "inconclusive"}


def front(points: Sequence[Row], axis: str) -> list[str]:
    """Those that no other equals in both and beats in one, cheapest first."""
    known = [each for each in points if each[axis] is not None]
    kept = unbeaten(known, lambda each: (each["pass_rate"], -each[axis]))
    return [each["agent"] for each in sorted(kept, key=lambda each: each[axis])]


def pareto(rows: Rows) -> Row | None:
    """On the tasks that every agent was judged on, or an outage could move one along."""
    scored = {name: found for name, own in rows.items() if (found := measures.scores(own))}
    if len(scored) < 2:
        return None
    common = [
        task for task in next(iter(scored.values())) if all(task in it for it in scored.values())
    ]
    if not common:
        return None
    points = []
    for name, scores in scored.items():
        own = [row for row in rows[name] if row["task"] in common and row["passed"] is not None]
        point: Row = {"agent": name, "pass_rate": fmean(scores[task] for task in common)}
        for axis in ("cost_usd", "seconds"):
            point[axis] = (
                None if (it := measures.total(own, axis)) is None else float(it) / len(own)
            )
        points.append(point)
    best = max(points, key=lambda each: each["pass_rate"])["agent"]
    return {
        "tasks": len(common),
        "points": points,
        "cost_front": front(points, "cost_usd"),
        "time_front": front(points, "seconds"),
        "best": best,
        "against_best": {
            name: _compared(scored[best], scores, common)
            for name, scores in scored.items()
            if name != best
        },
    }


def features(contestants: Sequence[Contestant], rows: Rows) -> list[Row]:
    return [_feature(it, rows[it.whole], rows[it.name]) for it in contestants if it.whole]


def _feature(who: Contestant, whole: Sequence[Row], less: Sequence[Row]) -> Row:
    off, on = measures.scores(less), measures.scores(whole)
    comparison = _compared(off, on, [task for task in on if task in off])
    sizes = {row["task"]: row["prompt_tokens"] for row in less if row["prompt_tokens"]}
    saved = [
        row["prompt_tokens"] - sizes[row["task"]]
        for row in whole
        if row["prompt_tokens"] and row["task"] in sizes
    ]
    return {
        "agent": who.whole,
        "feature": who.without,
        "verdict": PLACE[comparison["verdict"]],
        "comparison": comparison,
        # A note's first request has only some of the features.
        "tokens": median_low([it for it in saved if it] or [0]) if saved else None,
    }


def _compared(
    baseline: Mapping[str, float], candidate: Mapping[str, float], tasks: list[str]
) -> Row:
    return paired.describe([(baseline[it], candidate[it]) for it in tasks], higher_is_better=True)
