"""What `execute` has to train."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from carl.research.sweeps.evidence import Evidence, Finding
from carl.research.sweeps.proposals import step_in_words
from carl.research.sweeps.schema import Row
from carl.research.sweeps.sweep import DIVERGED, Sweep
from carl.train.schema import Config
from carl_core.errors import InputError

ANCHOR = "anchor"


@dataclass(frozen=True)
class Task:
    """The anchor, a row, or a step of a row's adequacy plan: one config, for each seed."""

    row: Row | None
    variant: dict[str, Any] = field(default_factory=dict)
    anew: bool = False

    @property
    def label(self) -> str:
        if not self.row:
            return "The anchor"
        return f"Row {self.row.label}" + f" with {step_in_words(self.variant)}" * bool(self.variant)

    @property
    def is_screen(self) -> bool:
        return bool(self.row and self.row.is_screen)

    def config(self, sweep: Sweep, seed: int) -> Config:
        parts = [sweep.id, *([self.row.order, self.row.delta_ref] if self.row else [ANCHOR])]
        name = "-".join(map(str, parts + ["followup"] * bool(self.variant)))
        return sweep.config(self.row, self.variant, {"name": name, "training.seed": seed})

    def seeds_due(self, sweep: Sweep) -> list[int]:
        seeds = sweep.definition.seeds
        if self.is_screen:
            return seeds[:1]
        runs = {} if self.anew else sweep.runs(self.row, self.variant)
        return [seed for seed in seeds if not (seed in runs and runs[seed].scored)]


def due(sweep: Sweep, only: str | None, *, rerun: bool, followup: bool) -> list[Task]:
    """Raises, before anything trains, if one of them is refused."""
    if rerun and only is None:
        hint = "Name it with --row N, or --row anchor."
        raise InputError("carl.usage.invalid", "--rerun is for one row.", hint)
    if only == ANCHOR:
        return [task for task in [Task(None, anew=rerun)] if task.seeds_due(sweep)]
    evidence = Evidence(sweep)
    chosen = [evidence.of(sweep.row(only))] if only else evidence.findings
    tasks = [
        task
        for each in chosen
        for task in _of_row(sweep, each, named=bool(only), rerun=rerun, followup=followup)
        if task.seeds_due(sweep)
    ]
    only_screens = tasks and all(task.is_screen for task in tasks)
    anchor = [Task(None)] if Task(None).seeds_due(sweep) and not only_screens else []
    return anchor + tasks


def _of_row(
    sweep: Sweep, finding: Finding, *, named: bool, rerun: bool, followup: bool
) -> Iterator[Task]:
    row, status, anew = finding.row, finding.status, rerun and not followup
    if status == "skipped":
        if named:
            message = f"Row {row.label} is marked as skipped."
            raise InputError("carl.usage.invalid", message, "Set its status to ready, to run it.")
        return
    if (error := finding.refusal) and not (anew and error.code == "carl.sweep.stale"):
        raise InputError(error.code, f"{sweep.origin(row)}: {error.message}", error.hint)
    if named and followup and (row.is_screen or not row.variants):
        message = f"Row {row.label} has no follow-up to run."
        hint = "Give a benchmark_full row a parameter_adequacy_plan, in queue.yaml."
        raise InputError("carl.usage.invalid", message, hint)
    # A row that failed would mostly fail again, so it waits to be named.
    if anew or (status != "screened" and (named or status != "failed")):
        yield Task(row, anew=anew)
    if row.is_screen or anew:
        return
    found = finding.comparison
    is_worse = found and found.verdict == "worse" and not finding.no_worse
    for variant in row.variants:
        runs, failures = sweep.runs(row, variant), sweep.failures(row, variant)
        if rerun:
            yield Task(row, variant, anew=True)
        elif DIVERGED in failures:
            continue
        elif (followup and (named or is_worse)) or (runs and not failures):
            yield Task(row, variant)
