"""Recording decisions, and ending a sweep. Call these within `Store.changing`."""

from typing import Any

from carl.research import commented
from carl.research.running import alone
from carl.research.sweeps import locks, syncing
from carl.research.sweeps.evidence import Evidence, Finding
from carl.research.sweeps.proposals import propose
from carl.research.sweeps.schema import Decision, Row
from carl.research.sweeps.store import DEFINITION, PROMOTED
from carl.research.sweeps.sweep import Sweep
from carl.runtime.runs import now
from carl.train.config import portable
from carl_core.errors import InputError


def is_edited(row: Row) -> bool:
    """Its decision was written by hand, against the proposal and with no reason."""
    return bool(row.decision and row.decision != row.proposed and not row.overrule)


def unreasoned(sweep: Sweep, row: Row) -> InputError:
    flags = ("--row", row.order, "--decision", row.decision, "--reason TEXT")
    return InputError(
        "carl.sweep.no_reason",
        f"{sweep.origin(row)} has the decision {row.decision}, which was not the one proposed.",
        f"Record why, with `{sweep.command('decide', *flags)}`; or set it to null.",
    )


def accept(sweep: Sweep, only: Row | None) -> None:
    """Record the proposals. An overruled row stays as the person left it."""
    evidence, changes = _evidence(sweep), []
    for finding in [evidence.of(only)] if only else evidence.findings:
        row, proposed = finding.row, propose(evidence, finding).decision
        if is_edited(row) and row.decision != proposed:
            raise unreasoned(sweep, row)
        has_run = finding.status in ("completed", "failed", "screened")
        if not row.overrule and (has_run or only or row.decision):
            changes.append((row, {"decision": proposed, "proposed": proposed}))
    sweep.update_rows(changes)


def overrule(sweep: Sweep, row: Row, decision: Decision, reason: str | None) -> None:
    evidence = _evidence(sweep)
    proposal = propose(evidence, finding := evidence.of(row))
    if decision == "keep" and not finding.comparison:
        message = f"Row {row.label} has no result to keep. {proposal.reason}"
        raise InputError("carl.sweep.not_kept", message, proposal.next_action)
    values: dict[str, Any] = {"decision": decision, "proposed": proposal.decision, "overrule": None}
    earlier = (
        [f"Earlier overruled to {row.decision}: {row.overrule.reason}"] if row.overrule else []
    )
    if decision == proposal.decision:
        earlier += [reason] if reason else []
    elif not (reason and reason.strip()):
        message = f"Row {row.label} is proposed as {proposal.decision}. {proposal.reason}"
        raise InputError("carl.sweep.no_reason", message, "To overrule that, give a --reason.")
    else:
        by, at = sweep.store.context.principal.name, now()
        values["overrule"] = {"proposed": proposal.decision, "reason": reason, "by": by, "at": at}
    sweep.update_rows([(row, values | ({"notes": row.note_lines + earlier} if earlier else {}))])


def promotable(sweep: Sweep, reference: str | None) -> Row:
    evidence = _evidence(sweep)
    if reference is not None:
        finding = evidence.of(sweep.row(reference))
    elif len(kept := [it for it in evidence.findings if _decision(evidence, it) == "keep"]) == 1:
        (finding,) = kept
    else:
        names = ", ".join(each.row.label for each in kept)
        raise InputError(
            "carl.sweep.not_kept",
            f"Several rows are kept: {names}." if kept else "No row is kept.",
            "Name one with --row."
            if kept
            else f"To end it with the anchor as it is: `{sweep.command('decide', '--finish')}`.",
        )
    row = finding.row
    if row.is_screen:
        message = f"Row {row.label} is only a screen, and so is never promoted."
        hint = "Set its execution_policy to benchmark_full, and execute it."
        raise InputError("carl.sweep.screen_only", message, hint)
    proposal = propose(evidence, finding)
    if not (finding.comparison and finding.is_isolated):
        message = f"Row {row.label} has no isolated result to promote. {proposal.reason}"
        raise InputError("carl.sweep.not_kept", message, proposal.next_action)
    if (decision := _decision(evidence, finding)) != "keep":
        why = row.overrule.reason if row.overrule else proposal.reason
        flags = ("--row", row.order, "--decision keep --reason TEXT")
        hint = f"A person may overrule that: `{sweep.command('decide', *flags)}`."
        raise InputError("carl.sweep.not_kept", f"Row {row.label} is {decision}. {why}", hint)
    return row


def finish(sweep: Sweep, promoted: Row | None) -> None:
    with alone(sweep.folder, f"sweep {sweep.id}"):
        accept(sweep, None)
        syncing.sync(sweep)
        sweep, root = sweep.again(), sweep.store.root
        if promoted:
            values = sweep.config(sweep.row(promoted.order)).model_dump(
                mode="json", exclude_unset=True
            )
            head = f"# Row {promoted.label} of sweep {sweep.id}, for `carl train --config`.\n"
            text = commented.dumped(portable(values, sweep.folder, root))
            sweep.store.write(sweep.folder / PROMOTED, head + text)
        order, seal = promoted and promoted.order, sweep.queue_hash()
        ending = {"at": now(), "promoted_row": order, "queue_hash": seal}
        sweep.store.rewrite(
            sweep.folder / DEFINITION,
            lambda held: commented.update(held, {"status": "finished", "finished": ending}),
        )
        sweep.store.list_in_index(sweep.again().definition)


def _evidence(sweep: Sweep) -> Evidence:
    sweep.refuse_if_finished()
    locks.require_intact(sweep)
    if error := sweep.missing_runs():
        raise error
    return Evidence(sweep)


def _decision(evidence: Evidence, finding: Finding) -> Decision | None:
    """From today's evidence, which may have moved since `decide`."""
    row = finding.row
    return row.decision if row.overrule else propose(evidence, finding).decision
