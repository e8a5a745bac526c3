"""Running a recipe: read, pass each row through the steps, and write the folder."""

import json
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from carl.data.curation import duplicates, filters, folder, language
from carl.data.curation.card import dataset_card
from carl.data.curation.fuzzy import fuzzy
from carl.data.curation.items import Flow, Item, Stage
from carl.data.curation.overlap import without_overlap
from carl.data.curation.recipe import as_yaml, relative, resolved
from carl.data.curation.records import Records
from carl.data.curation.redaction import redact, redacting
from carl.data.curation.schema import Recipe
from carl.data.curation.semantic import semantic
from carl.data.dataset import RowStream
from carl.data.drops import Tally
from carl.data.rows import Drop, Row
from carl.data.sources import short_name
from carl.data.values import name_key, to_written_json
from carl.runtime.operation import Context, Event
from carl_core.errors import InputError
from carl_core.files import write_text
from carl_core.hashing import hash_file
from carl_core.personal import scrubbed

PROGRESS_SECONDS = 5


def run_recipe(recipe: Recipe, device: str, context: Context) -> dict[str, Any]:
    output = Path(recipe.output)
    folder.check_output(output, [*recipe.sources(), *recipe.models()], context.cwd)
    stream = RowStream(recipe.input, recipe.columns)
    source = {"name": scrubbed(short_name(recipe.input)), "sha256": stream.sha256()}
    stages = [Stage(0, "read", context)]
    items = _read(stream, stages[0])
    for number, step in enumerate(recipe.steps, 1):
        stages.append(Stage(number, step.name, context))
        items = _flow(recipe, stages[-1], stream, device)(items)
    records = Records(stream.columns, recipe.keep_columns)
    with folder.writing(output) as scratch:
        rows = _write(_with_progress(items, "Curated", context), records, scratch)
        steps = _accounts(stages, rows)
        _check_outcome(steps, recipe, records)
        summary = {
            "source": source,
            "rows": rows,
            "kept": steps[-1]["rows_out"],
            "model_written": records.model_written,
            "sha256": hash_file(scratch / folder.ROWS),
            "steps": steps,
        }
        full = resolved(recipe, lambda path: relative(path, output))
        write_text(scratch / folder.RECIPE, as_yaml(full))
        write_text(scratch / folder.CARD, dataset_card(recipe, summary))
        folder.write_manifest(scratch, summary)
    files = {"data": folder.ROWS, "card": folder.CARD, "recipe": folder.RECIPE}
    paths = {key: str(output / name) for key, name in {**files, "lineage": folder.LINEAGE}.items()}
    warnings = _warnings(stages, steps, records)
    remarks = {"notes": [*map(scrubbed, stream.files.notes)], "warnings": warnings}
    return {"status": "curated", "output": str(output), **paths, **summary, **remarks}


def _flow(recipe: Recipe, stage: Stage, stream: RowStream, device: str) -> Flow:
    *earlier, step = recipe.steps[: stage.number]

    def redacted(row: Row) -> Row:
        for each in filter(None, (step.redact for step in earlier)):
            row, _ = redact(row, each.kinds, stream.columns)
        return row

    if step.length:
        return filters.by_length(step.length, stage)
    if step.pattern:
        return filters.by_pattern(step.pattern, stage)
    if step.language:
        return language.by_language(step.language, stage)
    if step.exact_dedup:
        return duplicates.exact(step.exact_dedup, stage)
    if step.fuzzy_dedup:
        return fuzzy(step.fuzzy_dedup, stage)
    if step.semantic_dedup:
        return semantic(step.semantic_dedup, stage, device)
    if step.eval_overlap:
        return without_overlap(step.eval_overlap, stage, recipe.columns, redacted)
    return redacting(step.settings, stage, stream.columns)


def _read(stream: RowStream, stage: Stage) -> Iterator[Item]:
    return _with_progress(_items(stream, stage), "Read", stage.context)


def _items(stream: RowStream, stage: Stage) -> Iterator[Item]:
    name, shown = short_name(stream.source), lru_cache(scrubbed)
    number, drops = 0, Tally()
    for number, read in enumerate(stream, 1):
        item = Item(number, shown(read.file or name), read.line, None, None)
        if isinstance(read, Drop):
            stage.remove(item, shown(read.reason))
            drops.add(read)
        else:
            item.row, item.id_before = read, read.id
        yield item
    if refusal := drops.refusal(stream.source, number):
        raise refusal


def _with_progress(items: Iterable[Item], verb: str, context: Context) -> Iterator[Item]:
    due = time.monotonic() + PROGRESS_SECONDS
    for item in items:
        context.poll()
        if time.monotonic() > due:
            due = time.monotonic() + PROGRESS_SECONDS
            context.emit(Event("activity", f"{verb} {item.number:,} rows"))
        yield item


def _write(items: Iterable[Item], records: Records, scratch: Path) -> int:
    """How many rows came in."""
    number = kept = 0
    with (
        (scratch / folder.ROWS).open("w", encoding="utf-8", newline="\n") as data,
        (scratch / folder.LINEAGE).open("w", encoding="utf-8", newline="\n") as lineage,
    ):
        for item in items:
            number = item.number
            if item.row:
                kept += 1
                data.write(to_written_json(records.of(item.row)) + "\n")
            lineage.write(json.dumps(_lineage(item, kept)) + "\n")
    return number


def _lineage(item: Item, output_line: int) -> dict[str, Any]:
    changed = item.row and item.redactions
    return {
        "row": item.number,
        "file": item.file,
        "line": item.line,
        "id_before": item.id_before,
        "id_after": item.row and (item.row.id if changed else item.id_before),
        "kept": item.row is not None,
        **({"output_line": output_line} if item.row else item.removal),
        **({"redactions": item.redactions} if item.redactions else {}),
        **({"notes": list(dict.fromkeys(item.notes))} if item.notes else {}),
    }


def _accounts(stages: list[Stage], rows: int) -> list[dict[str, Any]]:
    accounts = []
    for stage in stages:
        removed = stage.reasons.total()
        counts = {"rows_in": rows, "removed": removed, "rows_out": rows - removed}
        tallies = {"reasons": dict(stage.reasons.most_common()), "notes": dict(stage.notes)}
        accounts.append(
            {"number": stage.number, "step": stage.name} | counts | tallies | stage.facts
        )
        rows -= removed
    return accounts


def _listed(reasons: dict[str, int]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in reasons.items())


def _check_outcome(steps: list[dict[str, Any]], recipe: Recipe, records: Records) -> None:
    if not steps[-1]["rows_out"]:
        removals = [
            f"Step {step['number']}, {step['step']}: {_listed(step['reasons'])}."
            for step in steps
            if step["removed"]
        ]
        raise InputError(
            "carl.curate.nothing_left",
            f"The recipe removes every row, so nothing was written. {' '.join(removals)}",
            "Loosen or remove the step that takes too many.",
        )
    for name in recipe.keep_columns or []:
        if name_key(name) not in records.seen:
            raise InputError(
                "carl.data.columns",
                f"keep_columns names '{name}', which no kept row has beside its prompt.",
                f"They have: {', '.join(sorted(records.seen)) or 'no other column'}.",
            )


def _warnings(
    stages: list[Stage], steps: list[dict[str, Any]], records: Records
) -> list[dict[str, str]]:
    warnings = []
    if count := stages[0].reasons.total():
        message = f"{count:,} of the rows can't be trained on. {folder.LINEAGE} gives their lines."
        warnings.append(("carl.data.dropped", message))
    for step in steps[1:]:
        if step["removed"] > step["rows_out"]:
            share = step["removed"] / step["rows_in"]
            message = f"Step {step['number']}, {step['step']}, removed {share:.0%} of its rows."
            warnings.append(("carl.curate.most_removed", message))
    for old, new in records.renamed.items():
        message = f"The column '{old}' is now '{new}', or training would read it differently."
        warnings.append(("carl.curate.column_renamed", message))
    return [{"code": code, "message": message} for code, message in warnings]
