"""The length and pattern filters."""

import regex

from carl.data.curation.items import Flow, Item, Stage, row_by_row, texts
from carl.data.curation.schema import Length, Pattern
from carl.data.rows import Row
from carl_core.errors import InputError
from carl_core.redaction import excerpt

PATTERN_SECONDS = 5.0


def by_length(settings: Length, stage: Stage) -> Flow:
    def size(text: str) -> int:
        return len(text.split() if settings.unit == "words" else text.strip())

    def visit(item: Item, row: Row) -> None:
        sizes = [*map(size, texts(row, settings.part))] or [0]
        if settings.part != "reply":
            sizes = [sum(sizes)]
        if settings.min is not None and min(sizes) < settings.min:
            stage.remove(item, f"under {settings.min} {settings.unit}", length=min(sizes))
        elif settings.max is not None and max(sizes) > settings.max:
            stage.remove(item, f"over {settings.max} {settings.unit}", length=max(sizes))

    return row_by_row(visit)


def by_pattern(settings: Pattern, stage: Stage) -> Flow:
    flags = regex.IGNORECASE if settings.ignore_case else 0
    keep, drop = (
        [regex.compile(pattern, flags) for pattern in patterns or []]
        for patterns in (settings.keep, settings.drop)
    )

    def matches(pattern: regex.Pattern[str], item: Item, turns: list[str]) -> bool:
        try:
            return any(pattern.search(text, timeout=PATTERN_SECONDS) for text in turns)
        except TimeoutError as error:
            # Dropping the row instead would make the output depend on the machine's speed.
            raise InputError(
                "carl.curate.slow_pattern",
                f"Step {stage.number}: the pattern {excerpt(pattern.pattern, 80)!r} ran for over "
                f"{PATTERN_SECONDS:g} seconds on {item.file}, line {item.line}.",
                "Rewrite it so that no repeat can match the same text in two ways, as (a|aa)+ can.",
            ) from error

    def visit(item: Item, row: Row) -> None:
        turns = texts(row, settings.part)
        for number, pattern in enumerate(drop, 1):
            if matches(pattern, item, turns):
                stage.remove(item, f"matches drop pattern {number}")
                return
        if keep and not any(matches(pattern, item, turns) for pattern in keep):
            stage.remove(item, "matches no keep pattern")

    return row_by_row(visit)
