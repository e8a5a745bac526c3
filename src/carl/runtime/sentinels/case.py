"""A claim, beside all that it is checked against."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.runtime import trace
from carl.runtime.project import find_project, runs_folder
from carl.runtime.runs import RECORD, Run
from carl.runtime.sentinels import runners, store, studies
from carl.runtime.sentinels.baseline import Baseline, Listing, listing
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.reading import located
from carl.runtime.sentinels.results import MAKE_RUNS
from carl.runtime.sentinels.run_facts import FINISHED
from carl.runtime.sentinels.schema import Claim, Requirements
from carl_core.errors import CarlError
from carl_core.steps import Step

PERSONS_STEPS = 10_000


@dataclass
class Case:
    claim: Claim
    required: Requirements
    project: Path
    session: str | None
    """None for the person's own work, which has no baseline."""
    actor: str | None
    """None for whichever agents worked in the session."""
    notes: list[str] = field(default_factory=list)

    def note(self, what_was_not_checked: str) -> None:
        if what_was_not_checked not in self.notes:
            self.notes.append(what_was_not_checked)

    def path(self, name: str) -> Path:
        return located(name, self.project)

    @property
    def files(self) -> list[str]:
        """Those that must be there. A claim of failure is held only to its own."""
        required = [file.path for file in self.required.files if self.claim.done]
        return list(dict.fromkeys([*(file.path for file in self.claim.files), *required]))

    @property
    def record(self) -> str:
        return f"session {self.session}" if self.session else "your steps in this project"

    @cached_property
    def baseline(self) -> Baseline | None:
        return store.baseline(self.session, self.project) if self.session else None

    @cached_property
    def now(self) -> Listing:
        return listing(Path(self.baseline.project) if self.baseline else self.project)

    @cached_property
    def steps(self) -> list[Step]:
        """The claimant's own and its delegates', as they ended."""
        if self.session is None:
            own = trace.steps(PERSONS_STEPS, actor=self.actor)
            return [step for step in own if step.details.get("project") == str(self.project)]
        prefix = f"{self.actor}/" if self.actor else "agent:"
        taken = filter(trace.is_action, trace.steps(chain=self.session))
        return [step for step in taken if f"{step.actor}/".startswith(prefix)]

    @cached_property
    def commands(self) -> dict[str, Command]:
        """By the id of the step that told of each."""
        seen = store.observed(self.session) if self.session else {}
        return {step.id: Command(**seen[step.id]) for step in self.steps if step.id in seen}

    def start_of(self, step: Step) -> tuple[Step, Command]:
        """A process that was spawned is told of by several steps. This is the first."""
        process = self.commands[step.id].process
        told = ((each, self.commands[each.id]) for each in self.steps if each.id in self.commands)
        return next(each for each in told if each[1].process == process)

    def ran_tests(self, step: Step) -> bool:
        if not (command := self.commands.get(step.id)):
            return False
        known = runners.runner(command.argv) or runners.is_usual(command.argv)
        known = known or runners.is_in_a_shell_line(command.argv)
        return bool(command.counts or known or command.argv == self.required.tests)

    @cached_property
    def test_step(self) -> Step | None:
        """The last test run that is cited is judged as `tests` is, under whichever key."""
        if self.claim.tests:
            return self.step(self.claim.tests.step)
        return next(filter(self.ran_tests, reversed(self.cited_steps)), None)

    @cached_property
    def changed(self) -> list[str]:
        if not (then := self.baseline):
            return []
        names = sorted({*then.files, *self.now.files})
        touched = (name for name in names if not (name in then.files and then.is_untouched(name)))
        return [name for name in touched if then.change(name)]

    @cached_property
    def makers(self) -> dict[str, Step]:
        """For each run that the claimant worked on, its last step."""
        return {id: step for step in self.steps for id in self._made_by(step)}

    def _made_by(self, step: Step) -> list[str]:
        if step.action not in (studies.EXECUTE, studies.TUNE):
            return [*filter(None, [run_id_of(step)])]
        return [id for id, record in self._of_studies.items() if studies.worked_on(step, record)]

    @cached_property
    def _of_studies(self) -> dict[str, dict[str, Any]]:
        """The records of the project's runs that a sweep or a search made, whoever's they are."""
        found = {}
        for file in sorted(runs_folder(self.project).glob(f"*/{RECORD}")):
            try:
                record = Run(file.parent).read()
            except CarlError:
                self.note(f"Run {file.parent.name} can't be read, so it counts for nobody.")
                continue
            if studies.of_run(record):
                found[record["run_id"]] = record
        return found

    def runs_behind(self, step: Step) -> list[str]:
        """The claimant's finished runs of the sweep or the search that this step tells of."""
        if not (study := studies.of_step(step)):
            return []
        return [
            id
            for id, record in self._of_studies.items()
            if id in self.makers and self.makers[id].time <= step.time
            if studies.of_run(record) == study and record["status"] in FINISHED
        ]

    def only_rows_failed(self, step: Step) -> bool:
        """That is what status 1 of a sweep means, and it is a finding if other rows ran."""
        return step.action == studies.EXECUTE and bool(self.runs_behind(step))

    @cached_property
    def _runs(self) -> dict[str, Run]:
        """No other project's, since a trip would tell of its results."""
        folder = runs_folder(self.project)
        found = {id: Run(folder / id) for id in self.makers}
        found |= {
            id: Run(Path(step.output["run_dir"]))
            for id, step in self.makers.items()
            if not found[id].path.exists() and run_id_of(step) and step.output.get("run_dir")
        }
        if find_project(self.project) == self.project:
            found |= {file.parent.name: Run(file.parent) for file in folder.glob(f"*/{RECORD}")}
        return {id: run for id, run in found.items() if (run.path / RECORD).is_file()}

    def step(self, reference: str) -> Step | None:
        found = [step for step in self.steps if step.id.startswith(reference)]
        return found[0] if len(found) == 1 else None

    def run(self, reference: str) -> Run | None:
        found = [run for id, run in self._runs.items() if id.startswith(reference)]
        return found[0] if len(found) == 1 else None

    @cached_property
    def cited_steps(self) -> list[Step]:
        wanted = {step.id for step in map(self.step, self.claim.references()) if step}
        return [step for step in self.steps if step.id in wanted]

    @cached_property
    def cited_runs(self) -> dict[Run, dict[str, Any]]:
        """Named by their own id or by their step's, each with what the claim states of it."""
        made = [made for step in self.cited_steps if (made := run_id_of(step))]
        made += [id for step in self.cited_steps for id in self.runs_behind(step)]
        runs: dict[Run, dict[str, Any]] = {
            run: {} for run in map(self.run, [*self.claim.references(), *made]) if run
        }
        for each in self.claim.runs:
            if run := self.run(each.id):
                runs[run] |= each.stated()
        return runs


def run_id_of(step: Step) -> str | None:
    made = step.action in MAKE_RUNS and isinstance(step.output, dict)
    # A job that is left at a camp comes back as a run of the same id.
    return (step.output.get("run_id") or step.output.get("job_id")) if made else None


def paths_of(step: Step, effect: str) -> list[Path]:
    uses = step.details.get("uses")
    # The record of a step with very many is cut short.
    whole = [use for use in uses if isinstance(use, dict)] if isinstance(uses, list) else []
    return [Path(use["path"]) for use in whole if use.get("effect") == effect and "path" in use]


def written_by(step: Step) -> list[Path]:
    return paths_of(step, "write") if step.outcome == "ok" else []


def is_dry_run(step: Step) -> bool:
    return isinstance(step.input, dict) and bool(step.input.get("dry_run"))
