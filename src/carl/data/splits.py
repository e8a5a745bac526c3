"""Holding rows out. Splits go by normalised prompt, so no prompt is on both sides."""

import math
from collections.abc import Iterable
from dataclasses import replace

from carl.data.dataset import Dataset
from carl.data.rows import BadRow, Row
from carl_core.errors import InputError


def split_off(dataset: Dataset, fraction: float, most: int) -> tuple[Dataset, Dataset]:
    """The rest, and the rows whose prompts hash lowest. Order and seed play no part."""
    keys = [row.prompt_key for row in dataset.rows]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise InputError(
            "carl.data.too_few_rows",
            f"{dataset.name} has too few different prompts to hold any out.",
            "Add rows, name a file in data.eval, or set eval.gate to none.",
        )
    held = set(distinct[: min(most, len(distinct) - 1, math.ceil(fraction * len(distinct)))])
    keyed = list(zip(keys, dataset.rows, strict=True))
    return (
        replace(dataset, rows=[row for key, row in keyed if key not in held]),
        replace(dataset, rows=[row for key, row in keyed if key in held], dropped=[]),
    )


def without_overlap(dataset: Dataset, seen: Iterable[Row], where: str) -> Dataset:
    keys = {key for row in seen for key in row.seen_prompt_keys}

    def check(row: Row) -> None:
        if row.prompt_key in keys:
            raise BadRow(f"a prompt that is also in {where}")

    return dataset.keeping(check)
