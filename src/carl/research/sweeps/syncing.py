"""Bringing a sweep's files up to date with its runs."""

from typing import Any

from carl.research.sweeps import cards, figures, matrix, report
from carl.research.sweeps.confounders import COMPUTED
from carl.research.sweeps.evidence import Evidence
from carl.research.sweeps.forest import Forest
from carl.research.sweeps.report import Report
from carl.research.sweeps.schema import Row
from carl.research.sweeps.store import IMAGE, MATRIX
from carl.research.sweeps.sweep import Sweep
from carl.runtime.operation import Use
from carl_core.errors import CarlError

PROPOSED = "Proposed: "
"""A next_action that starts otherwise is a person's own, and stays."""


def sync(sweep: Sweep) -> Report:
    """Call it within `Store.changing`. Of a finished sweep, only the matrix is made again."""
    sweep = sweep.again()
    store, found = sweep.store, report.of_sweep(Evidence(sweep))
    if not sweep.is_finished:
        sweep.export(sweep.facts.values())
        sweep.update_rows(
            (row, _for_the_queue(row, shown))
            for row, shown in zip(sweep.rows, found["rows"], strict=True)
        )
        for row in found["rows"]:
            if row["folder"] and row["comparison"]:
                card = cards.result_card(found, row)
                store.write(sweep.folder / row["folder"] / cards.RESULT, card)
        store.list_in_index(sweep.definition)
    store.write(sweep.folder / MATRIX, matrix.rendered(found))
    forest = Forest.of(found)
    drawn = forest and _draw(sweep, forest)
    return with_display(found) | {"image": str(sweep.folder / IMAGE) if drawn else None}


def with_display(found: Report) -> Report:
    forest = Forest.of(found)
    return found | {
        "table": figures.table(found),
        "plot": forest.text() if forest else [],
        "followups": [
            {"order": row["order"], "text": each}
            for row in found["rows"]
            for each in figures.followups(found, row)
        ],
        "caption": figures.caption(found),
        "matrix": f"{found['folder']}/{MATRIX}",
    }


def _for_the_queue(row: Row, shown: Report) -> dict[str, Any]:
    values = {key: shown[key] for key in ("status", "failure", "interpretation_status")}
    if shown["family"]:
        values["family"] = shown["family"]
    # A person's own come first, as they were written.
    kept = [each.model_dump() for each in row.confounders if each.code not in COMPUTED]
    values["confounders"] = kept + [it for it in shown["confounders"] if it["code"] in COMPUTED]
    if not row.next_action or row.next_action.startswith(PROPOSED):
        is_due = shown["interpretation_status"] not in ("pending", "overruled")
        values["next_action"] = (PROPOSED + shown["proposal"]["next_action"]) * is_due
    return values


def _draw(sweep: Sweep, forest: Forest) -> bool:
    file, context = sweep.folder / IMAGE, sweep.store.context
    context.require(Use("read", file))
    # Another machine's fonts would make other bytes of the same plot.
    if not (file.is_file() and forest.digest.encode() in file.read_bytes()):
        try:
            sweep.store.write(file, forest.image())
        except CarlError as error:
            if error.code != "carl.extra.missing":
                raise
            message = f"{IMAGE} is not up to date. {error.message}"
            context.warn_of(CarlError(error.code, message, error.hint))
            return False
    return True
