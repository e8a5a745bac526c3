"""How far the judges agree, and how far their mean would move with other rows."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from carl_core.comparison import CONFIDENCE

SEED = 0
RESAMPLES, FEWEST_RESAMPLES, MOST_DRAWS = 2000, 200, 10_000_000


def bootstrap(scores: Sequence[float]) -> dict[str, Any] | None:
    """The percentile interval of the mean over resampled rows. None if all rows score alike."""
    if len({*scores}) < 2:
        return None
    # Sorted, so that the rows' order changes nothing.
    ordered, n, draw = sorted(scores), len(scores), random.Random(SEED)
    count = max(FEWEST_RESAMPLES, min(RESAMPLES, MOST_DRAWS // n))
    means = sorted(sum(draw.choices(ordered, k=n)) / n for _ in range(count))
    tail = round(count * (1 - CONFIDENCE) / 2)
    return {"low": means[tail - 1], "high": means[-tail], "resamples": count, "seed": SEED}


def agreement(rows: Sequence[Sequence[str]]) -> dict[str, Any]:
    """`raw` is the share of pairs of votes on a row that are alike. `alpha` is Krippendorff's.

    It allows for judges that abstain, and is 0 where they agree only as often as chance has it.
    """
    counted = [Counter(votes) for votes in rows if len(votes) > 1]
    if not counted:
        return {"raw": None, "alpha": None, "rows": 0}
    totals = sum(counted, Counter())
    n = totals.total()
    raw = sum(_alike(row) / (row.total() - 1) for row in counted) / n
    chance = _alike(totals) / (n * (n - 1))
    alpha = (raw - chance) / (1 - chance) if chance < 1 else None
    return {"raw": raw, "alpha": alpha, "rows": len(counted)}


def _alike(votes: Counter[str]) -> int:
    return sum(count * (count - 1) for count in votes.values())
