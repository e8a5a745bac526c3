"""Dev rows: those that a model was not trained on, and that no verdict rests on."""

from collections.abc import Mapping
from dataclasses import replace

from carl.data.curation.copies import copies
from carl.data.dataset import Dataset, load_dataset
from carl.data.readers import Files
from carl.data.rows import BadRow, Row
from carl.data.sources import short_name
from carl.research.failures.known import Known, in_runs_columns
from carl.runtime.models import ancestry
from carl.runtime.operation import Context
from carl.runtime.runs import Run
from carl_core.errors import InputError

Columns = Mapping[str, str | None]
Warnings = list[tuple[str, str]]


def ancestors(run: Run, context: Context) -> list[Run]:
    model = run.config()["model"]
    return ancestry(context.cwd, model["base"], model["start_adapter"])


def further(known: Known, source: str, columns: Columns | None, context: Context) -> Dataset:
    """The rows of another source, less those that can't be dev rows."""
    _refuse_the_test_file(known, source)
    if columns is None:
        like = known.sets.get("dev") or known.sets["train"]
        columns = in_runs_columns(source, known, like)
    elif known.config.preprocessing.system_prompt:
        columns = {"system": None, **columns}
    rows = load_dataset(source, columns, context.poll).without_duplicates()
    trained = {key for row in known.trained for key in row.seen_prompt_keys}

    def check(row: Row) -> None:
        if row.model_written:
            raise BadRow("being model-written")
        if row.prompt_key in trained:
            raise BadRow("a prompt that the run trained on")

    rows = rows.keeping(check)
    tested = copies(rows.rows, known.rows("test", "retain"), context)
    kept = [row for row, is_tested in zip(rows.rows, tested, strict=True) if not is_tested]
    # Counted, but with no lines: those would say which rows the verdict rests on.
    left_out = [f"{sum(tested)} for being test rows, or nearly"] * any(tested)
    if not kept:
        raise InputError(
            "carl.failures.not_dev_rows",
            f"No row of {rows.name} can be a dev row of run {known.run.id}: "
            f"{'; '.join(filter(None, [*left_out, rows.describe_drops()]))}.",
            "Give rows that it was neither trained nor tested on.",
        )
    notes = [f"Left out of {rows.name}: {each}." for each in left_out]
    return replace(rows, rows=kept, notes=[*rows.notes, *notes])


def _refuse_the_test_file(known: Known, source: str) -> None:
    """Under any name. Read through other columns, its rows would no longer look like themselves."""
    whole = ["retain"] + ["test"] * (not known.config.data.eval_ids)
    if Files(source).sha256() in (known.sets[name].sha256 for name in whole if name in known.sets):
        raise InputError(
            "carl.failures.not_dev_rows",
            f"{short_name(source)} holds test rows of run {known.run.id}, which are kept for the "
            "verdict.",
            "Give rows that it was neither trained nor tested on.",
        )


def unseen(rows: Dataset, run: Run, context: Context) -> tuple[Dataset, Warnings]:
    """Less the prompts of the runs that this one went on from. Their own dev rows may stay."""
    seen, warnings = set[str](), []
    for earlier in ancestors(run, context):
        try:
            trained = Known.of(earlier, context.poll).trained
        except InputError as error:
            message = f"Can't tell what run {earlier.id} trained on. {error.message}"
            warnings.append(("carl.eval.overlap_unknown", message))
        else:
            seen.update(key for row in trained for key in row.seen_prompt_keys)

    def check(row: Row) -> None:
        if row.prompt_key in seen:
            raise BadRow("a prompt that an earlier run of this model trained on")

    if not (rows := rows.keeping(check)).rows:
        raise InputError(
            "carl.failures.not_dev_rows",
            f"The model that run {run.id} began from was trained on every one of these rows.",
            f"Give rows that it has never seen: `carl eval failures {run.id} --data FILE`.",
        )
    return rows, warnings
