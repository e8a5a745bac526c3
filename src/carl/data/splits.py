"""Holding rows out. Splits go by normalised prompt, so no prompt is on both sides."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from carl.data.dataset import Dataset, duplicate_key
from carl.data.rows import BadRow, Drop, Row
from carl_core.errors import InputError


def split_off(dataset: Dataset, fraction: float, most: int) -> tuple[Dataset, Dataset]:
    """The rest, and the rows whose prompts hash lowest. Order and seed play no part.

    Nor do model-written rows. They all stay with the rest, for the caller to check for overlap.
    """
    keys = [None if row.model_written else row.prompt_key for row in dataset.rows]
    distinct = sorted(set(filter(None, keys)))
    if len(distinct) < 2:
        raise InputError(
            "carl.data.too_few_rows",
            f"{dataset.name} has too few different prompts to hold any out."
            + " Model-written rows never are." * (None in keys),
            "Add rows, name a file in data.eval, or set eval.gate to none.",
        )
    held = set(distinct[: min(most, len(distinct) - 1, math.ceil(fraction * len(distinct)))])
    keyed = list(zip(keys, dataset.rows, strict=True))
    return (
        replace(dataset, rows=[row for key, row in keyed if key not in held]),
        replace(dataset, rows=[row for key, row in keyed if key in held], dropped=[]),
    )


def fraction_of(dataset: Dataset, fraction: float) -> Dataset:
    """That share of the rows, rounded up to a whole prompt. A smaller share lies in a larger.

    These are the prompts that hash highest: those that a split of the file is last to hold out.
    """
    keys = [row.prompt_key for row in dataset.rows]
    # Rounded first, so that 0.1 of 30 rows is 3 and not 4.
    count = max(1, math.ceil(round(fraction * len(keys), 6)))
    lowest = min(sorted(keys)[-count:], default="")
    keyed = zip(keys, dataset.rows, strict=True)
    return replace(dataset, rows=[row for key, row in keyed if key >= lowest])


def some_of(dataset: Dataset, count: int, check: Callable[[Row], object]) -> Dataset:
    """Up to `count` rows that pass `check`, from the same end as `fraction_of`."""
    rows, taken, dropped = dataset.rows, set[int](), list(dataset.dropped)
    ranks = [(row.prompt_key, duplicate_key(row)) for row in rows]
    for at in sorted(range(len(rows)), key=ranks.__getitem__, reverse=True):
        if len(taken) == count:
            break
        try:
            check(rows[at])
        except BadRow as fault:
            dropped.append(Drop(rows[at].line, str(fault), rows[at].file))
        else:
            taken.add(at)
    return replace(dataset, rows=[rows[at] for at in sorted(taken)], dropped=dropped)


def without_overlap(dataset: Dataset, seen: Iterable[Row], where: str) -> Dataset:
    keys = {key for row in seen for key in row.seen_prompt_keys}

    def check(row: Row) -> None:
        if row.prompt_key in keys:
            raise BadRow(f"a prompt that is also in {where}")

    return dataset.keeping(check)
