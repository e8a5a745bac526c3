"""A file's rows, with an account of every one that was dropped."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from carl.data.readers import Record, read_records, unreadable
from carl.data.rows import BadRow, Drop, Row
from carl.data.shapes import Shape
from carl.data.sources import short_name
from carl_core.hashing import hash_file, hash_value

MOST_UNREADABLE = 0.2
"""Past this share of unreadable rows, the file has probably been misunderstood."""
RECORDS_FOR_DETECTION = 1000


@dataclass(frozen=True)
class Dataset:
    source: str
    sha256: str
    columns: dict[str, str]
    """Which column was taken for each part of a row."""
    rows: list[Row]
    dropped: list[Drop] = field(default_factory=list)

    @property
    def name(self) -> str:
        return short_name(self.source)

    def keeping(self, check: Callable[[Row], object]) -> "Dataset":
        """Without the rows for which `check` raises `BadRow`."""
        rows, dropped = [], list(self.dropped)
        for row in self.rows:
            try:
                check(row)
            except BadRow as fault:
                dropped.append(Drop(row.line, str(fault)))
            else:
                rows.append(row)
        return replace(self, rows=rows, dropped=dropped)

    def without_duplicates(self) -> "Dataset":
        seen: set[str] = set()

        def check(row: Row) -> None:
            # Without a gold answer, the other columns are what a reward function tells rows by.
            key = row.id if row.gold is not None else hash_value([row.id, row.columns])
            if key in seen:
                raise BadRow("a duplicate of an earlier row")
            seen.add(key)

        return self.keeping(check)

    def describe_drops(self) -> str:
        lines = defaultdict(list)
        for drop in self.dropped:
            lines[drop.reason].append(str(drop.line))
        return "; ".join(
            f"{len(at)} for {reason} (line{'s' * (len(at) > 1)} "
            f"{', '.join(at[:3])}{', ...' * (len(at) > 3)})"
            for reason, at in lines.items()
        )


class RowStream:
    """A source's rows and drops, in order, one at a time. It can be read more than once."""

    def __init__(self, source: str, columns: Mapping[str, str | None]) -> None:
        self.source = source
        opening = islice(read_records(source), RECORDS_FOR_DETECTION)
        self.shape = Shape(
            [r for r in opening if isinstance(r, Record)], columns, short_name(source)
        )
        self.columns = self.shape.columns

    def sha256(self) -> str:
        return hash_file(Path(self.source))

    def __iter__(self) -> Iterator[Row | Drop]:
        for record in read_records(self.source):
            if isinstance(record, Drop):
                yield record
                continue
            try:
                yield self.shape.row(record)
            except BadRow as fault:
                yield Drop(record.line, str(fault))


def load_dataset(
    source: str, columns: Mapping[str, str | None], poll: Callable[[], None]
) -> Dataset:
    stream = RowStream(source, columns)
    dataset = Dataset(source, stream.sha256(), stream.columns, [])
    for item in stream:
        poll()
        if isinstance(item, Drop):
            dataset.dropped.append(item)
        else:
            dataset.rows.append(item)
    total = len(dataset.rows) + len(dataset.dropped)
    if not total:
        raise unreadable(f"{source} has no rows.", "A table needs a header and at least one row.")
    if len(dataset.dropped) > MOST_UNREADABLE * total:
        raise unreadable(
            f"{len(dataset.dropped)} of the {total} rows of {source} can't be used: "
            f"{dataset.describe_drops()}.",
            "Mend or remove those rows, or name the columns with --columns.",
        )
    return dataset
