"""A plan that only steers, with files of its own: the user's may hold the test rows too."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.data.dataset import Dataset
from carl.data.readers import Record, read_records
from carl.data.rows import BadRow, Row
from carl.data.shapes import to_row
from carl.data.values import to_written_json
from carl.runtime.operation import Context
from carl.train import sets
from carl.train.plan import Plan
from carl.train.planning import make_plan
from carl.train.schema import Columns, Data, Mix
from carl_core.errors import CarlError
from carl_core.files import write_text
from carl_core.hashing import hash_value

WITHHELD = ("test", "retain")


def without_test_rows(plan: Plan, folder: Path, context: Context) -> Plan:
    """It trains on the same rows in the same order, and is scored on the same dev rows."""
    kept = {name: rows for name, rows in plan.sets.items() if name not in WITHHELD}
    # KTO's bad rows are read from the file of its good ones.
    bad = {sets.bad_name(it, plan.stages): sets.set_name(it, plan.stages) for it in plan.stages}
    together: dict[str, list[Row]] = defaultdict(list)
    for name, rows in kept.items():
        together[bad.get(name, name)] += rows.rows
    files = {name: _written(replace(kept[name], rows=it), folder) for name, it in together.items()}
    columns = {name: Columns(**{"system": None} | rows.columns) for name, rows in kept.items()}
    config = plan.config.model_copy(deep=True)
    config.data = Data(
        train=files["train"],
        columns=columns["train"],
        dev=files.get("dev"),
        eval_columns=columns.get("dev"),
        mix=Mix(data=files["mix"], columns=columns["mix"]) if "mix" in kept else None,
    )
    for own, planned in zip(config.training.stages or [], plan.stages, strict=False):
        if own.data:
            name = sets.set_name(planned, plan.stages)
            own.data, own.columns = files[name], columns[name]
    config.eval.gate, config.eval.retain = "none", None
    apart = make_plan(config, context)
    apart.warnings = plan.warnings
    if _contents(apart.sets) != _contents(kept):
        raise CarlError(
            "carl.compute.inseparable",
            f"The rows of {kept['train'].name} are read differently without the test rows, "
            "which must not leave this machine.",
            "Name every column in data.columns, or leave out --compute.",
        )
    return apart


def _contents(found: dict[str, Dataset]) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    return {name: [(row.id, row.columns) for row in each.rows] for name, each in found.items()}


def _written(rows: Dataset, folder: Path) -> str:
    """The records as the user wrote them, for rewards that read other columns."""
    at: dict[tuple[str | None, int], list[Record]] = defaultdict(list)
    for record in read_records(rows.source, rows.columns.values()):
        if isinstance(record, Record):
            at[record.file, record.line].append(record)
    # A whole array may lie on one line.
    shared = {
        _key(row): record
        for records in at.values()
        for record in records * (len(records) > 1)
        if (row := _row_of(record, rows))
    }
    own = (shared.get(_key(row)) or next(iter(at[row.file, row.line]), None) for row in rows.rows)
    text = "".join(f"{to_written_json(record.value)}\n" for record in own if record)
    if not (file := folder / f"{hash_value(text)[:16]}.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_text(file, text)
    return str(file)


def _row_of(record: Record, rows: Dataset) -> Row | None:
    try:
        return to_row(record, rows.columns)
    except BadRow:
        # It was dropped when the file was first read.
        return None


def _key(row: Row) -> str:
    """Not its id, which a mark as bad changes."""
    said = [turn["content"] for turn in (*row.messages, *row.chosen, *row.rejected)]
    return hash_value([row.file, row.line, said, row.text, row.tools, row.columns])
