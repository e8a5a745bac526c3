"""What training would make of a source, found in one pass that keeps no rows."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from carl.data.dataset import RowStream, duplicate_key
from carl.data.doubts import DOUBTFUL
from carl.data.drops import EXAMPLES, NO_REPLY, Tally
from carl.data.rows import BadRow, Drop, Row
from carl.data.seen import Seen, scratch_database
from carl.data.sources import short_name
from carl.runtime.operation import Context, Event
from carl_core.errors import InputError

if TYPE_CHECKING:
    from carl.data.token_report import TokenReport

MOST_LISTED = 100_000
"""Drops past this many are counted but not listed, so that the report stays small."""
LEAST_KEPT = 0.1
_SECONDS_BETWEEN_NEWS = 10


def usable(stream: RowStream, context: Context) -> Iterator[Row | Drop]:
    """The stream, with a gap among the replies as a drop. Training finds those only later."""
    told = time.monotonic()
    for count, item in enumerate(stream):
        if not count % 256 and time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
            told = time.monotonic()
            context.emit(Event("activity", f"Read {count:,} rows of {short_name(stream.source)}"))
        if isinstance(item, Row) and stream.shape.expects_replies and not item.teaches:
            yield Drop(item.line, NO_REPLY, item.file)
        else:
            yield item


def place(item: Row | Drop) -> dict[str, Any]:
    return {"line": item.line} | ({"file": item.file} if item.file else {})


def by_reason(tally: Tally) -> list[dict[str, Any]]:
    return [
        {"reason": reason, "count": count, "first": list(map(place, tally.first[reason]))}
        for reason, count in tally.counts.most_common()
    ]


class _Repeats:
    def __init__(self, seen: Seen) -> None:
        self.count = 0
        self.first: list[dict[str, Any]] = []
        self._seen = seen

    def add(self, row: Row) -> None:
        if self._seen.add(key := duplicate_key(row), row.line):
            return
        self.count += 1
        if self.count <= EXAMPLES:
            # Only the line is kept, which in a source of several files would mislead.
            earlier = {} if row.file else {"same_as": self._seen.line_of(key)}
            self.first.append(place(row) | earlier)


def check(
    stream: RowStream, held_out: RowStream | None, tokens: "TokenReport | None", context: Context
) -> dict[str, Any]:
    with scratch_database("the rows") as first, scratch_database("the rows") as second:
        rows, prompts = Seen(first), Seen(second)
        report = _survey(stream, tokens, _Repeats(rows), prompts if held_out else None, context)
        overlap = _overlap(held_out, prompts, context) if held_out else None
    notes = [*stream.files.notes, *(held_out.files.notes if held_out else [])]
    doubts = [*stream.shape.doubts, *(held_out.shape.doubts if held_out else [])]
    warnings = [{"code": DOUBTFUL, "message": doubt} for doubt in doubts]
    return report | {"eval": overlap, "notes": notes, "warnings": warnings}


def _survey(
    stream: RowStream,
    tokens: "TokenReport | None",
    repeats: _Repeats,
    prompts: Seen | None,
    context: Context,
) -> dict[str, Any]:
    unread, dropped = Tally(), Tally()
    listed: list[dict[str, Any]] = []
    rows = without_reply = model_written = 0
    first_row = None
    for item in usable(stream, context):
        rows += 1
        if isinstance(item, Drop):
            unread.add(item)
        else:
            if prompts:
                for key in item.seen_prompt_keys:
                    prompts.add(key, item.line)
            item = _fitted(item, tokens) if tokens else item
        if isinstance(item, Drop):
            dropped.add(item)
            if len(listed) < MOST_LISTED:
                listed.append(place(item) | {"reason": item.reason})
        else:
            repeats.add(item)
            without_reply += not item.teaches
            model_written += bool(item.model_written)
            first_row = first_row or item.canonical()
    refusal = unread.refusal(stream.source, rows)
    if refusal and not rows:
        raise refusal
    kept = rows - dropped.total
    if not refusal and tokens and kept <= LEAST_KEPT * (rows - unread.total):
        refusal = InputError(
            "carl.data.too_few_rows",
            f"Only {kept} of the {rows} rows fit this model.",
            "Mend those rows, or check --columns, the model and --max-length.",
        )
    return {
        "source": stream.source,
        "shape": stream.shape.name,
        "columns": stream.columns,
        "unused_columns": stream.shape.unused,
        "rows": rows,
        "kept": kept,
        "dropped": listed,
        "drops_by_reason": by_reason(dropped),
        "without_reply": without_reply,
        "model_written": model_written,
        "duplicates": repeats.count,
        "first_duplicates": repeats.first,
        "first_row": first_row,
        "tokens": tokens.summary() if tokens else None,
        "refusal": refusal.to_dict() if refusal else None,
    }


def _fitted(row: Row, tokens: "TokenReport") -> Row | Drop:
    try:
        tokens.add(row)
    except BadRow as fault:
        return Drop(row.line, str(fault), row.file)
    return row


def _overlap(held_out: RowStream, prompts: Seen, context: Context) -> dict[str, Any]:
    dropped = Tally()
    first: list[dict[str, Any]] = []
    rows = overlap = 0
    for item in usable(held_out, context):
        rows += 1
        if isinstance(item, Drop):
            dropped.add(item)
        elif prompts.line_of(item.prompt_key) is not None:
            overlap += 1
            if overlap <= EXAMPLES:
                first.append(place(item))
    refusal = dropped.refusal(held_out.source, rows)
    if not refusal and overlap == rows - dropped.total:
        refusal = InputError(
            "carl.data.too_few_rows",
            f"Every prompt of {short_name(held_out.source)} is also in the training data.",
            "Give other rows, or leave the eval set out and some will be held out for you.",
        )
    return {
        "source": held_out.source,
        "rows": rows,
        "kept": rows - dropped.total,
        "drops_by_reason": by_reason(dropped),
        "overlap": overlap,
        "first_overlaps": first,
        "refusal": refusal.to_dict() if refusal else None,
    }
