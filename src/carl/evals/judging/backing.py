"""Whether the sentinel bears the judges out. Without that, no gate passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from carl.evals import paired
from carl_core.comparison import MARGIN
from carl_core.seeded import compare_seeded

Details = dict[str, Any] | None
REFUSED, UNPARSED, FAILED = ABSTENTIONS = "refused", "unparsed", "failed"
_KEPT = {"panel", "rulings", "score", "outcome", "doubt", "sentinel", "sentinel_name"}
CONFIRMED = 0.9
"""The share of the judges' passes that a sentinel which shows no gain must pass too."""


def is_judged(details: Details) -> bool:
    if not (isinstance(details, dict) and details.keys() >= _KEPT):
        return False
    named = isinstance(details["sentinel_name"], str)
    return named and isinstance(details["sentinel"], int | float | None)


@dataclass(frozen=True)
class Checked:
    """What the sentinel made of one run's answers."""

    scores: list[float | None]
    passed: int
    """By the judges."""
    doubted: int
    """Of those, the ones that the sentinel fails."""

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]]) -> "Checked":
        doubts = [row["doubt"] for row in rows if row["score"]]
        return cls([row["sentinel"] for row in rows], len(doubts), doubts.count("disagreement"))


def cause_of(details: Details) -> str | None:
    """Why judges gave a row no score."""
    if not (details and is_judged(details) and details["outcome"] == "no_verdict"):
        return None
    silent = (it for it in details["votes"].items() if it[1]["vote"] in ABSTENTIONS)
    for name, vote in silent:
        return f"too few of the judges voted; {name}: {vote['vote']}, {vote['reason']!r}"
    return "no reference to judge it against"


def compared(
    before: Sequence[Details], after: Sequence[Details], margin: float | None
) -> dict[str, Any] | None:
    """The sentinel's own comparison, plus `backs` and `reason`. None if no judge scored."""
    both = [(a, b) for a, b in zip(before, after, strict=True) if a and b]
    if not (both := [pair for pair in both if all(map(is_judged, pair))]):
        return None
    pairs = paired.scored_by_both(*([it[side]["sentinel"] for it in both] for side in (0, 1)))
    found = paired.describe(pairs, higher_is_better=True, margin=margin)
    name = " and ".join(sorted({each["sentinel_name"] for _, each in both}))
    own = Checked.of([each for _, each in both])
    cause = _objection(found, len(both) - len(pairs), own.doubted, own.passed)
    reason = cause and f"Judges never gate alone, and the sentinel ({name}) {cause}"
    return found | {"scorer": name, "backs": not cause, "reason": reason}


def objection_over_seeds(
    before: Sequence[Checked], after: Sequence[Checked], margin: float | None
) -> str | None:
    """The same for a sweep's row or a tuner's winner. Each side has a run for each seed."""
    rows = zip(*(run.scores for run in (*before, *after)), strict=True)
    found: dict[str, Any] = {"verdict": "inconclusive", "no_worse": False}
    found["margin"] = margin = MARGIN if margin is None else margin
    if not (unscored := sum(None in row for row in rows)):
        theirs, ours = ([[it or 0 for it in run.scores] for run in arm] for arm in (before, after))
        (seeded,) = compare_seeded(theirs, [ours])
        found |= {"verdict": seeded.verdict, "no_worse": seeded.no_worse(margin)}
    counts = sum(run.doubted for run in after), sum(run.passed for run in after)
    cause = _objection(found, unscored, *counts)
    return cause and f"Judges never decide alone, and their sentinel {cause}"


def _objection(found: dict[str, Any], unscored: int, doubted: int, passed: int) -> str | None:
    if unscored:
        return f"has no score for {unscored} rows."
    if found["verdict"] == "worse":
        return "shows the model to be worse."
    if found["verdict"] == "better":
        return None
    if doubted > (1 - CONFIRMED) * passed + 1e-9:
        return (
            f"shows no gain, and fails {doubted} of the {passed} answers that the judges passed. "
            "Settle them with `carl eval review`."
        )
    if not found["no_worse"]:
        return (
            f"shows neither a gain nor that the model is within {found['margin']:.3g} of where it "
            "began. Add rows, or raise eval.margin."
        )
    return None
