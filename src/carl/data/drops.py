"""The account of dropped rows, and when there are too many to go on."""

from collections import Counter
from collections.abc import Iterable

from carl.data.marks import BAD_EXAMPLE, NO_WEIGHT
from carl.data.pairs import IDENTICAL
from carl.data.readers import unreadable
from carl.data.rows import Drop
from carl_core.errors import InputError

MOST_UNREADABLE = 0.2
"""Past this share of unreadable rows, the file has probably been misunderstood."""
NO_REPLY = "no reply to train on"
_UNDERSTOOD = (BAD_EXAMPLE, NO_WEIGHT, IDENTICAL, NO_REPLY)
EXAMPLES = 10


class Tally:
    """How many rows were dropped for each reason, and the first few of them."""

    def __init__(self, drops: Iterable[Drop] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, list[Drop]] = {}
        for drop in drops:
            self.add(drop)

    def add(self, drop: Drop) -> None:
        self.counts[drop.reason] += 1
        if self.counts[drop.reason] <= EXAMPLES:
            self.first.setdefault(drop.reason, []).append(drop)

    @property
    def total(self) -> int:
        return self.counts.total()

    def describe(self) -> str:
        return "; ".join(
            f"{count} for {reason} ({_places(self.first[reason][:3])}{', ...' * (count > 3)})"
            for reason, count in self.counts.items()
        )

    def refusal(self, source: str, rows: int) -> InputError | None:
        """Why training won't start on a source of so many rows with these drops, if it won't."""
        if not rows:
            return unreadable(
                f"{source} has no rows.", "A table needs a header and at least one row."
            )
        unread = self.total - sum(self.counts[reason] for reason in _UNDERSTOOD)
        if unread <= MOST_UNREADABLE * rows and self.total < rows:
            return None
        keep_the_rest = " `carl data convert` writes out the usable ones." * (self.total < rows)
        return unreadable(
            f"{self.total} of the {rows} rows of {source} can't be used: {self.describe()}.",
            f"Mend or remove those rows, or name the columns with --columns.{keep_the_rest}",
        )


def _places(drops: list[Drop]) -> str:
    if any(drop.file for drop in drops):
        return ", ".join(f"{drop.file} line {drop.line}" for drop in drops)
    return f"line{'s' * (len(drops) > 1)} {', '.join(str(drop.line) for drop in drops)}"
