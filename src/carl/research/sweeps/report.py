"""A sweep's evidence as plain data: what --json prints, and what the cards and matrix say."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from carl.research import instability
from carl.research.facts import Facts, told
from carl.research.sweeps import isolation
from carl.research.sweeps.evidence import Evidence, Finding, Trial, score
from carl.research.sweeps.proposals import propose, step_in_words
from carl.research.sweeps.schema import Interpretation

Report = dict[str, Any]
_HELD_OUT = ("test", "dev", "retain")


def of_sweep(evidence: Evidence) -> Report:
    sweep = evidence.sweep
    definition, anchor = sweep.definition, evidence.anchor
    passes = all({*run.scores} <= {0, 1, None} for run in anchor) and bool(anchor)
    return {
        "sweep_id": sweep.id,
        "description": definition.description,
        "status": "finished" if sweep.is_finished else "open",
        "parent": definition.parent,
        "promoted_row": definition.finished and definition.finished.promoted_row,
        "folder": str(sweep.folder),
        "primary_metric": definition.primary_metric,
        "higher_is_better": evidence.higher_is_better,
        "pass_fail": definition.primary_metric == "accuracy" or passes,
        "margin": evidence.margin,
        "seeds": definition.seeds,
        "tried": evidence.tried,
        "locked_eval": definition.locked_eval.model_dump(),
        "control_baseline": definition.control_baseline.model_dump()
        | {"score": anchor[0].untrained if anchor else None},
        "anchor": definition.anchor.model_dump(include={"run_id", "other_seed_run_ids", "source"})
        | {"result": result(anchor)},
        "rows": [of_row(evidence, each) for each in evidence.findings],
    }


def of_row(evidence: Evidence, finding: Finding) -> Report:
    row, root = finding.row, evidence.sweep.store.root
    proposal = propose(evidence, finding)
    return row.model_dump(mode="json") | {
        "status": finding.status,
        "family": finding.family,
        "overrides": finding.overrides,
        "failure": _failure(evidence, finding),
        "interpretation_status": _interpretation(finding, proposal.decision),
        "confounders": [each.model_dump() for each in finding.confounders],
        "changes": finding.changes,
        "summary": "; ".join(isolation.in_words(finding.changes)),
        "isolated": finding.is_isolated,
        "refusal": finding.refusal and told(finding.refusal.message, root),
        "result": result(finding.runs),
        "comparison": finding.comparison
        and asdict(finding.comparison) | {"no_worse": finding.no_worse},
        "retention": finding.retention and asdict(finding.retention),
        "gained": finding.gained,
        "adequacy": [*map(_trial, finding.trials)],
        "proposal": {key: told(each, root) for key, each in proposal._asdict().items()},
    }


def result(runs: Sequence[Facts]) -> Report | None:
    """Means over the seeds."""
    if not runs:
        return None
    scores = [run.mean for run in runs]
    beside = [name for name in runs[0].beside if all(name in run.beside for run in runs)]
    return {
        "score": score(runs),
        "seed_scores": scores,
        "seed_spread": stdev(scores) if len(scores) > 1 else None,
        **{name: fmean(run.beside[name] for run in runs) for name in beside},
        "train_seconds": fmean(run.train_seconds or 0 for run in runs),
        "steps": round(fmean(run.steps for run in runs)),
        "train_rows": sum(it.rows for name, it in runs[0].data.items() if name not in _HELD_OUT),
        "trainable_parameters": runs[0].trainable_parameters,
        "instability": max((run.instability for run in runs), key=instability.rank),
    }


def _trial(trial: Trial) -> Report:
    return {
        "step": step_in_words(trial.step),
        "outcome": trial.outcome,
        "score": score(trial.runs) if trial.runs else None,
        "comparison": trial.comparison and asdict(trial.comparison),
    }


def _failure(evidence: Evidence, finding: Finding) -> str | None:
    if finding.status != "failed":
        return None
    failures = {} if finding.row.is_screen else evidence.sweep.failures(finding.row)
    return next(iter(failures.values()), finding.row.failure)


def _interpretation(finding: Finding, proposed: str) -> Interpretation:
    row = finding.row
    if row.overrule:
        return "overruled"
    if finding.status == "screened":
        return "diagnostic"
    if row.decision == proposed != "defer":
        return "settled"
    return "open" if finding.status in ("completed", "failed") else "pending"
