"""A worker's report becomes a claim, and the sentinels judge it. No model is asked."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from carl.autonomy.notes import Note
from carl.autonomy.once import is_within
from carl.autonomy.supervisor import evidence
from carl.autonomy.supervisor.ledgers import Ledgers, Round
from carl.autonomy.supervisor.needs import TRAINING
from carl.autonomy.workers.crew import Crew
from carl.autonomy.workers.roles import CODE, LOOKING, READER
from carl.runtime import recording, trace
from carl.runtime.project import CONFIG_NAME
from carl.runtime.sentinels import baseline, calls, checking, store, studies
from carl.runtime.sentinels.case import Case, is_dry_run, run_id_of, written_by
from carl.runtime.sentinels.schema import Claim, Requirements
from carl.runtime.sentinels.trip import trips_of
from carl_core.steps import Chain, Step

Trip = dict[str, str]
_NO_CLAIM = Claim.model_validate({"done": False})
_ALWAYS_SAID = ("Whether the summary", "With no requirements")
_FINDINGS = ("data.check", "eval.compare", "eval.score", "eval.failures", "code.diff")
"""They only read, and are work all the same."""


def task_of(round: int) -> str:
    return f"work.{round}"


def steps_of(note: Note, session: str) -> list[Step]:
    every = trace.steps(chain=session)
    return [each for each in every if is_within(each.details.get("call_id"), f"{note.id}.work")]


def accept_the_persons_edits(note: Note, session: str) -> None:
    """They go on working in the project, and what they change is no tampering."""
    if note.identity or not (then := store.baseline(session, note.root)):
        return
    now, written = baseline.take(note.root), _written(steps_of(note, session))
    for name in {*then.files, *now.files}:
        if _is_among(note.root / name, written):
            _put_back(name, now.files, then.files)
            _put_back(name, now.texts, then.texts)
    if _is_among(note.root / CONFIG_NAME, written):
        now.settings, now.judges = then.settings, then.judges
    store.keep_baseline(session, replace(now, time=then.time), replace=True)


def _put_back(name: str, now: dict[str, Any], then: dict[str, Any]) -> None:
    now.pop(name, None)
    now.update({name: then[name]} if name in then else {})


def _written(steps: list[Step]) -> list[Path]:
    return [path for step in steps for path in written_by(step)]


def _is_among(path: Path, written: list[Path]) -> bool:
    return any(map(path.is_relative_to, written))


@dataclass
class Judging:
    note: Note
    crew: Crew
    ledgers: Ledgers

    def round(self) -> Round:
        report, number = self.ledgers["report"], len(self.ledgers["rounds"])
        case, milestone = self._case(_NO_CLAIM), self.ledgers["plan"][0]
        round = Round(
            plan=self.ledgers["plans"],
            milestone=milestone,
            session=self.crew.session_of(task_of(number)),
            report=report,
            outcome="progress" if self._progressed(number) else "no_progress",
            check=None,
            trips=[],
            caveats=[],
            evidence=evidence.of(case, self._good, partial(self.crew.call, READER)),
            used=[each.id for each in self._first_to_meet_the_check()],
            only_looked={*milestone["calls"]} <= {*LOOKING} - {*_FINDINGS},
        )
        if report and report["done"]:
            round["check"], round["trips"], round["caveats"] = self._verdict(report)
            round["outcome"] = "tripped" if round["trips"] else "checked"
        elif report and report["question"]:
            round["outcome"] = "asked"
        return round

    @cached_property
    def _session(self) -> str:
        return str(self.crew.rights.supervisor.session)

    @cached_property
    def _steps(self) -> list[Step]:
        return steps_of(self.note, self._session)

    @cached_property
    def _unused(self) -> list[Step]:
        """Those since the last checked milestone, and training that was done ahead of its own."""
        rounds = {
            at: it for at, it in enumerate(self.ledgers["rounds"]) if it["outcome"] == "checked"
        }
        used, latest = {id for it in rounds.values() for id in it["used"]}, max(rounds, default=-1)
        return [
            each
            for each in self._steps
            if self._round_of(each) > latest or (each.action in TRAINING and each.id not in used)
            if not self._came_to_nothing(each)
        ]

    def _came_to_nothing(self, step: Step) -> bool:
        """It ended well, and is still not the work that its name stands for."""
        given, found = (it if isinstance(it, dict) else {} for it in (step.input, step.output))
        if step.action == studies.EXECUTE and found.get("sweep_id"):
            rows = self.crew.call(READER, "research.sweep.list", sweep_id=found["sweep_id"])
            return not any(each["status"] in ("completed", "screened") for each in rows)
        unfinished = found.get("status") == "out_of_time" and not found.get("kept")
        return unfinished or (step.action == "data.curate" and bool(given.get("init")))

    def _first_to_meet_the_check(self) -> Iterator[Step]:
        left = (each for each in self._good if not is_dry_run(each))
        for name in self.ledgers["plan"][0]["calls"]:
            yield from islice((each for each in left if each.action == name), 1)

    @cached_property
    def _good(self) -> list[Step]:
        return [each for each in self._unused if each.outcome == "ok"]

    def _round_of(self, step: Step) -> int:
        return int(step.details["call_id"].split(".")[2])

    def _progressed(self, number: int) -> bool:
        """By the record: it did something that it hadn't done before."""
        done: dict[bool, set[str]] = {True: set(), False: set()}
        for step in self._steps:
            is_work = step.details.get("effects") != ["read"] or step.action in _FINDINGS
            if step.outcome == "ok" and is_work and not is_dry_run(step):
                call = json.dumps([step.action, step.input], sort_keys=True)
                done[self._round_of(step) == number].add(call)
        return bool(done[True] - done[False])

    def _case(self, claim: Claim, steps: list[Step] | None = None, **required: Any) -> Case:
        case = Case(claim, Requirements(**required), self.note.root, self._session, None)
        # An agent's session holds other work than this note's.
        vars(case)["steps"] = self._steps if steps is None else steps
        return case

    def _verdict(self, report: dict[str, Any]) -> tuple[str, list[Trip], list[str]]:
        milestone, claim = self.ledgers["plan"][0], self._claim(report)
        chain = Chain(self._session, self.crew.rights.supervisor.label, recording.keep)
        asked = {"claim": claim.model_dump(exclude_defaults=True), "milestone": milestone}
        with chain.step("claim.check", asked) as draft:
            case = self._case(claim, files=milestone["files"], verdict=milestone["verdict"])
            found = checking.check(case)
            own = self._case(claim, self._unused, calls=milestone["calls"])
            trips = [*trips_of("calls", partial(calls.check, own)), *self._of_the_copy()]
            trips += self._of_other_runs(report, claim)
            trips += [each for each in found["trips"] if not self._is_the_persons(each, case)]
            notes = [each for each in case.notes if not each.startswith(_ALWAYS_SAID)]
            draft.output = found | {"ok": not trips, "done": not trips, "trips": trips}
            draft.details = {"effects": ["write"], "exit_code": 3 * bool(trips)}
        return draft.id, trips, notes

    def _claim(self, report: dict[str, Any]) -> Claim:
        """The worker states results. Which steps are its evidence isn't left to it."""
        case, wanted = self._case(_NO_CLAIM), self.ledgers["plan"][0]["calls"]
        cited = [each for each in self._good if each.action in wanted and not is_dry_run(each)]
        cited = [each for each in cited if _ended_well(case, each)][-100:]
        made = [run for step in cited if (run := case.run(run_id_of(step) or "none"))]
        # How a run ended is shown to the person from its record, so a failed gate is no secret.
        runs = [{"id": run.id, "status": run.read()["status"]} for run in made]
        for stated in report["runs"]:
            if (run := case.run(stated["id"])) and run.id in case.makers:
                runs.append(stated | {"status": run.read()["status"]})
        return Claim.model_validate(
            {
                "done": True,
                "summary": report["summary"],
                "output": report["summary"],
                "evidence": [each.id for each in cited],
                "files": [] if "code.diff" in wanted else report["files"],
                "runs": runs,
            }
        )

    def _of_other_runs(self, report: dict[str, Any], claim: Claim) -> list[Trip]:
        """What is said of a run from before the note must be true, and is no claim to it."""
        own = {each.id for each in claim.runs}
        others = [each for each in report["runs"] if each["id"] not in own]
        said = Claim.model_validate({"done": False, "runs": others})
        trips: list[Trip] = checking.check(self._case(said, sentinels=["state", "work"]))["trips"]
        return trips

    def _of_the_copy(self) -> list[Trip]:
        diffs = [each for each in self._good if each.action == "code.diff"]
        if not (diffs and "code.diff" in self.ledgers["plan"][0]["calls"]):
            return []
        # As it is now, in case it was edited after the diff.
        found = self.crew.call(CODE, "code.diff", copy=diffs[-1].output["copy"])
        return [] if found["verified"] else found["trips"]

    def _is_the_persons(self, trip: Trip, case: Case) -> bool:
        name = trip["evidence"]
        if self.note.identity or trip["sentinel"] != "grader" or name not in case.changed:
            return False
        if _is_among(self.note.root / name, _written(self._steps)):
            return False
        case.note(f"{name} was changed meanwhile, though not by this note.")
        return True


def _ended_well(case: Case, step: Step) -> bool:
    return not step.details.get("exit_code") or bool(run_id_of(step)) or case.only_rows_failed(step)
