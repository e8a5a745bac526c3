"""Everything that can be wrong with a sweep's files. It changes nothing, and needs no run."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from carl.research.sweeps import checking, deciding, drift, locks, matrix, report
from carl.research.sweeps.evidence import Evidence, Finding
from carl.research.sweeps.proposals import propose
from carl.research.sweeps.store import EXPORT, MATRIX, QUEUE, Store
from carl.research.sweeps.sweep import Sweep
from carl_core.errors import CarlError, InputError, nearest


class Doubt(CarlError):
    """Worth knowing, but the sweep is valid."""


def validate(store: Store, folder: Path) -> dict[str, Any]:
    found: list[CarlError] = []
    try:
        found.extend(_faults(store, folder))
    except InputError as error:
        found.append(error)
    problems, doubts = (
        [
            {"code": it.code, "message": it.message, "hint": it.hint}
            for it in found
            if isinstance(it, Doubt) == is_doubt
        ]
        for is_doubt in (False, True)
    )
    return {
        "sweep_id": folder.name,
        "valid": not problems,
        "problems": problems,
        "warnings": doubts,
    }


def _faults(store: Store, folder: Path) -> Iterator[CarlError]:
    sweep = Sweep(store, folder)
    yield from (broken := [*locks.broken(sweep)])
    if broken:
        return
    evidence, render = Evidence(sweep), f"Run `{sweep.command('render')}`."
    ending = sweep.definition.finished
    if sweep.is_finished and not (ending and ending.queue_hash == sweep.queue_hash()):
        message = f"{folder / QUEUE} is not as it was when the sweep finished."
        yield InputError("carl.sweep.finished", message, "Restore it from git.")
    if sweep.id not in [each.sweep_id for each in store.index().sweeps]:
        yield Doubt("carl.sweep.unlisted", f"{store.index_file} doesn't list it.", render)
    yield from _of_runs(sweep, render)
    has_data = yield from _of_drift(sweep)
    for finding in evidence.findings:
        yield from _of_row(evidence, finding, has_data=has_data and not sweep.is_finished)
    if not store.holds(folder / MATRIX, matrix.rendered(report.of_sweep(evidence))):
        yield Doubt("carl.sweep.stale_matrix", f"{MATRIX} is not up to date.", render)


def _of_runs(sweep: Sweep, render: str) -> Iterator[CarlError]:
    held = sweep.definition.anchor.run_ids
    yield from filter(None, [sweep.missing_runs()])
    ran = {run.run_id for run in sweep.runs(None).values()}
    for each in (sweep.facts[run_id] for run_id in held if run_id in sweep.facts.keys() - ran):
        if each.seed in sweep.definition.seeds:
            message = f"Run {each.run_id} is not one of the anchor's own."
            yield InputError("carl.sweep.anchor_changed", message, locks.NEW_SWEEP)
    for run_id, run in sweep.facts.items():
        exported = sweep.exported.get(run_id)
        if exported and exported.scored and exported.scores != run.scores:
            message = f"{EXPORT} has other scores for run {run_id} than the run's own folder."
            yield InputError("carl.sweep.export_damaged", message, render)
        elif run.scored and not (exported and exported.scored):
            yield Doubt("carl.sweep.stale_export", f"{EXPORT} lacks run {run_id}.", render)
    listed = [sweep.effect(row.overrides) for row in sweep.rows]
    roles = [role for role in map(sweep.role, sweep.facts.values()) if role and role.overrides]
    for order in sorted(
        {it.order or 0 for it in roles if sweep.effect(it.overrides) not in listed}
    ):
        message = f"A change that ran as row {order} is no longer in the queue."
        yield Doubt("carl.sweep.row_gone", message, "It still counts among those tried.")


def _of_drift(sweep: Sweep) -> Generator[CarlError, None, bool]:
    """Returns whether the data is here."""
    if gone := ", ".join(drift.missing(sweep, sweep.config(None))):
        yield Doubt("carl.sweep.no_data", f"Not here: {gone}.", "So drift was not checked.")
        return False
    try:
        for each in [] if sweep.is_finished else drift.since_the_anchor(sweep):
            hint = "It would be a confounder of a row that ran now."
            yield Doubt(f"carl.sweep.{each.code}", each.message, hint)
    except InputError as error:
        yield error
        return False
    return True


def _of_row(evidence: Evidence, finding: Finding, *, has_data: bool) -> Iterator[CarlError]:
    sweep, row = evidence.sweep, finding.row
    who, proposed = sweep.origin(row), propose(evidence, finding).decision
    if finding.status == "skipped":
        return
    if error := finding.refusal:
        yield InputError(error.code, f"{who}: {error.message}", error.hint)
        return
    try:
        if has_data and finding.status == "ready":
            checking.check_data(sweep, row, finding.changes, who)
        elif has_data and "keep" in (proposed, row.decision):
            for each in drift.since_the_row(sweep, row):
                yield Doubt(f"carl.sweep.{each.code}", f"{who}: {each.message}", drift.UNTESTED)
    except InputError as error:
        yield error
    if row.delta_ref not in (deltas := sweep.store.catalogue().deltas):
        close = nearest(row.delta_ref, deltas)
        hint = f"Did you mean {close}?" if close else "Add it to deltas.yaml."
        yield Doubt("carl.sweep.no_delta", f"{who} names a delta that the catalogue lacks.", hint)
    if row.family and row.family != finding.family:
        message = f"{who} says its family is {row.family}, but it changes {finding.family}."
        yield InputError("carl.sweep.family", message, f"Set it to {finding.family}.")
    if deciding.is_edited(row) and row.decision != proposed:
        yield deciding.unreasoned(sweep, row)
    elif row.decision and not row.overrule and row.decision != proposed:
        message = f"{who} has the decision {row.decision}, but the evidence now says {proposed}."
        yield InputError("carl.sweep.stale_decision", message, f"Run `{sweep.command('decide')}`.")
    if row.overrule and not row.decision:
        yield InputError(
            "carl.config.invalid", f"{who} has an overrule but no decision.", "Add it."
        )
