"""The closed set of labels that some rows have, if they have one."""

from collections import Counter
from collections.abc import Sequence

from carl.data.rows import Row
from carl.evals import measures
from carl.evals.scorers import THOUGHT_END, plain

ROWS_FOR_EACH_LABEL = 5
MOST_SEEN_ONCE = 0.02
"""The share of answers that are seen once is about the chance that the next one is new."""
MOST_NUMBERED_LABELS = 10
"""More than these are more likely the results of sums."""


def final(text: str | None) -> str:
    """A model's thinking is not its answer."""
    return (text or "").rpartition(THOUGHT_END)[2].strip()


def labels_of(rows: Sequence[Row]) -> list[str]:
    """Each in the way that the rows most often spell it."""
    spelt = Counter(filter(None, (final(row.gold) for row in rows)))
    if not spelt or (kind := measures.scorer_for(rows)) not in ("exact", "numeric"):
        return []
    counts = Counter(map(plain, spelt.elements()))
    once = sum(count == 1 for count in counts.values())
    most = counts.total() / ROWS_FOR_EACH_LABEL
    most = min(most, MOST_NUMBERED_LABELS) if kind == "numeric" else most
    if not 2 <= len(counts) <= most or once > MOST_SEEN_ONCE * counts.total():
        return []
    return sorted({plain(text): text for text, _ in reversed(spelt.most_common())}.values())
