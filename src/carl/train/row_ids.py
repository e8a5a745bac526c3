"""`data.eval_ids`: a file that says which rows are the test rows."""

import re
from dataclasses import replace
from pathlib import Path

from carl.data.dataset import Dataset
from carl.runtime import texts
from carl_core.errors import InputError

_ID = re.compile(r"[0-9a-f]{16}")


def read_ids(file: Path) -> set[str]:
    if not file.is_file():
        raise _unreadable(f"There is no file {file}, which data.eval_ids names.")
    try:
        raw = file.read_bytes()
        text = texts.decoded(raw)
    except (OSError, UnicodeError) as error:
        raise _unreadable(f"Can't read {file} as text: {error}.") from error
    lines = [line.partition("#")[0].strip().lower() for line in re.split(r"\r\n?|\n", text)]
    for number, line in enumerate(lines, 1):
        if line and not _ID.fullmatch(line):
            raise _unreadable(f"{file}, line {number} is not a row's id.")
    if not (ids := set(filter(None, lines))):
        raise _unreadable(f"{file} lists no ids.")
    return ids


def listed(dataset: Dataset, file: Path) -> Dataset:
    """The rows that `file` names, in the dataset's order."""
    ids = read_ids(file)
    rows = [row for row in dataset.rows if row.id in ids]
    if gone := ids - {row.id for row in rows}:
        raise InputError(
            "carl.data.changed",
            f"{len(gone)} of the {len(ids)} rows that {file.name} lists, such as {min(gone)}, are "
            f"no longer in {dataset.source}.",
            "An id is a hash of its row, so put those rows back as they were, and read them with "
            f"the same columns (data.eval_columns). Or remove their ids from {file}, which makes "
            "it another test set.",
        )
    return replace(dataset, rows=rows, dropped=[])


def _unreadable(message: str) -> InputError:
    hint = "List one id on each line: 16 hex digits, as in a run's eval_candidate.jsonl."
    return InputError("carl.data.unreadable", message, hint)
