"""Whether the copy is kept: one comparison, with an interval that widens at every further try."""

from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

from carl.evals.evaluate import Result
from carl.evals.exam import rows_hash
from carl.evals.gate import Rules, judge
from carl.runtime import registry
from carl.runtime.runs import Run
from carl.train.adapting.materials import Materials
from carl_core.coherence import SIGMA
from carl_core.comparison import CONFIDENCE, MIN_ROWS

RULES = ("better", "no-worse")


def count_use(rows: str, attempt: str) -> int:
    """A discarded copy is no run, so its use is noted under the hash of what was tried."""
    return registry.count_test_set_use(rows, Run(Path(attempt)))


def widening(tries: int) -> float:
    """Try k gets 1/k² of the first's 2.5% chance of a false keep: 4.1% over any number of them."""
    chance, point = (1 - CONFIDENCE) / 2, NormalDist().inv_cdf
    return point(chance / tries**2) / point(chance)


def decide(
    materials: Materials, before: Sequence[Result], after: Sequence[Result], rule: str, attempt: str
) -> dict[str, Any]:
    """The gate's comparison, with `passed` and `reasons` by this rule."""
    exam, settings = materials.deciding, materials.plan.config.eval
    rules = Rules(
        "metric",
        exam.higher_is_better,
        settings.min_gain,
        settings.margin,
        checks_answers=exam.checks_answers,
    )
    found, rows = judge(before, after, rules), rows_hash(exam.dataset)
    tries = count_use(f"adapt:{materials.origin.trained.id}:{rows}", attempt)
    reasons = found["reasons"] if rule == "better" else _harms(found)
    low = None
    if found["n"] >= MIN_ROWS:
        low = found["gain"] - widening(tries) * (found["gain"] - found["low"])
        bar = settings.min_gain if rule == "better" else -found["margin"]
        if not reasons and not low > bar:
            reasons = [
                f"This is try {tries} on these rows. Allowing for that, the interval's low end is "
                f"{low:+.3g}, which is not above {bar:z.3g}."
            ]
    return found | {
        "passed": not reasons,
        "fails_run": bool(reasons),
        "reasons": reasons,
        "rule": rule,
        "rows": materials.role,
        "rows_hash": rows,
        "path": exam.dataset.source,
        "scorer": exam.scorer_name,
        "tries": tries,
        "adjusted_low": low,
    }


def _harms(found: dict[str, Any]) -> list[str]:
    before, after = found["before"], found["after"]
    sentinel = found.get("sentinel")
    signs = {
        f"The copy is not shown to be within {found['margin'] or 0:.3g} of the original.": (
            not found["no_worse"]
        ),
        "By the judge's sentinel, the copy is not shown to be no worse.": (
            sentinel and (not sentinel["no_worse"] or sentinel["n"] < found["n"])
        ),
        "The copy has collapsed: it gives one answer to nearly every prompt.": after["collapsed"],
        f"Mean phi is {after['phi']:.3f}, under the floor of {SIGMA}.": after["phi"] < SIGMA,
        "More of the copy's replies have no score.": after["errors"] > before["errors"],
    }
    return [reason for reason, is_so in signs.items() if is_so]
