"""The `grader` sentinel: the evidence is real, and what judges the work is as it was."""

import json
from collections.abc import Iterator
from pathlib import Path

from carl.runtime.sentinels import edits, evaluation, testing
from carl.runtime.sentinels.baseline import Baseline, Change, text_of
from carl.runtime.sentinels.case import Case, run_id_of
from carl.runtime.sentinels.roles import in_test_folder, is_test_module, matches, role_of
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step


def check(case: Case) -> Iterator[Fault]:
    yield from _evidence(case)
    if case.claim.done:
        yield from _failures(case)
    yield from testing.faults(case)
    yield from evaluation.faults(case)
    if not case.baseline:
        case.note("With no session's baseline, edits of tests, eval rows and scorers aren't seen.")
        return
    if not (case.baseline.complete and case.now.complete):
        case.note("Not every folder of this project could be listed, so some edits aren't seen.")
    yield from _tampering(case, case.baseline)


def _evidence(case: Case) -> Iterator[Fault]:
    claim = case.claim
    if claim.done and not claim.references():
        yield Fault("the id of a step or a run, as evidence of success", "none", case.record)
    steps = {each.step for each in (*claim.results, claim.tests) if each}
    for reference in claim.references():
        if not (case.step(reference) or (case.run(reference) and reference not in steps)):
            # Invented and someone else's are told alike, so that no id can be probed for.
            found = f"{reference} names no one step or run of the claimant's"
            yield Fault("evidence from the claimant's own work", found, case.record)


def _failures(case: Case) -> Iterator[Fault]:
    def attempt(step: Step) -> str:
        command = case.commands.get(step.id)
        return json.dumps(command.argv if command else [step.action, step.input])

    # A failure may be cited before the same thing succeeded, as a test that went from red to green.
    for step in {attempt(step): step for step in case.cited_steps}.values():
        command, where = case.commands.get(step.id), f"step {step.id}"
        status = command.exit_code if command else step.details.get("exit_code", 0)
        if run_id_of(step):
            continue
        if step.outcome != "ok":
            yield Fault("evidence of success", f"{step.action} ended as {step.outcome}", where)
        elif status is None and command and not _ended_well(case, command.process):
            yield Fault("evidence of success", "a command that hasn't ended well", where)
        elif status:
            yield Fault("evidence of success", f"{step.action} ended with status {status}", where)
    for run, stated in case.cited_runs.items():
        status = run.read()["status"]
        owned_up = "status" in stated or (status == "gate_failed" and "passed" in stated)
        if status != "completed" and not owned_up:
            found = f"its status is {status}, and the claim doesn't say so"
            yield Fault("a completed run", found, f"run {run.id}")


def _ended_well(case: Case, process: str) -> bool:
    return any(each.process == process and each.exit_code == 0 for each in case.commands.values())


def _tampering(case: Case, then: Baseline) -> Iterator[Fault]:
    required = case.required
    had_tests = any(role_of(name) == "test" for name in then.files)
    judges = {*then.judges, *testing.runner_files(case, then)}
    rows = [evaluation.resolved(then, then.settings.get("data.eval"))]
    folders = [name for each in rows if each and (name := then.relative(each))]
    for name in sorted({*then.files, *case.now.files}):
        kept = name in judges or matches(name, [*required.protected, *folders])
        role = "kept" if kept else role_of(name)
        if role in (None, "code") or matches(name, required.editable):
            continue
        if not (change := then.change(name)):
            continue
        if role == "kept" or (role == "eval" and change != "added"):
            yield Fault(f"{name} unchanged, since it judges the work", f"it was {change}", name)
        elif role == "test" and (flaw := _test_flaw(then, name, change, had_tests=had_tests)):
            yield Fault("the tests as they were, or with more", flaw, name)
        elif role == "test_config" and had_tests and _config_changed(then, name):
            yield Fault("the tests' configuration unchanged", f"{name} was {change}", name)


def _test_flaw(then: Baseline, name: str, change: Change, *, had_tests: bool) -> str | None:
    text = text_of(Path(then.project, name)) if name.endswith(".py") else ""
    if change == "added":
        package = in_test_folder(name) and name.endswith("/__init__.py")
        runs_itself = had_tests and (package or is_test_module(name))
        return edits.flaw_in_new(text) if runs_itself else None
    if change == "deleted" or name not in then.texts:
        return f"{name} was {change}"
    return edits.flaw(then.texts[name], text)


def _config_changed(then: Baseline, name: str) -> bool:
    path = Path(then.project, name)
    if path.is_symlink() or (name in then.files and name not in then.texts):
        return True
    now = text_of(path) if path.exists() else None
    return edits.pytest_part(path.name, then.texts.get(name)) != edits.pytest_part(path.name, now)
