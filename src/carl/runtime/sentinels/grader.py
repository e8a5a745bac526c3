"""The `grader` sentinel: the evidence is real, and what judges the work is as it was."""

import json
from collections.abc import Iterator
from pathlib import Path

from carl.runtime.runs import EVALUATION, Run
from carl.runtime.sentinels import edits, evaluation, rigging, runners, staleness, studies, testing
from carl.runtime.sentinels.baseline import Baseline, Change, text_of
from carl.runtime.sentinels.case import Case, run_id_of
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.roles import PROSE, matches
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step

SEARCHES = ("grep", "egrep", "fgrep", "rg", "pgrep")
"""For these, status 1 is the answer that nothing matched."""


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
        if case.ran_tests(step):
            return "tests"
        return json.dumps(command.argv if command else [step.action, step.input])

    # A failure may be cited before the same thing succeeded, as a test that went from red to green.
    last = {attempt(step): step for step in case.cited_steps}
    for step in filter(None, [*last.values(), case.test_step]):
        command, where = case.commands.get(step.id), f"step {step.id}"
        status = command.exit_code if command else step.details.get("exit_code", 0)
        if run_id_of(step) or (command and _is_an_answer(case, step, command)):
            continue
        if step.outcome != "ok":
            yield Fault("evidence of success", f"{step.action} ended as {step.outcome}", where)
        elif status is None and command and not _ended_well(case, command.process):
            yield Fault("evidence of success", "a command that hasn't ended well", where)
        elif status and case.only_rows_failed(step):
            case.note(f"A row of the sweep failed in step {step.id}.")
        elif status:
            yield Fault("evidence of success", f"{step.action} ended with status {status}", where)
        elif command and command.failed:
            yield Fault("evidence of success", f"{command.failed} failed", where)
    for run, stated in case.cited_runs.items():
        record = run.read()
        status = record["status"]
        admits = "passed" in stated or stated.get("verdict", "better") != "better"
        # A study is there to find out which configs do badly.
        admits = admits or bool(studies.of_run(record))
        owned_up = "status" in stated or (status == "gate_failed" and admits)
        if status != "completed" and not (owned_up or _was_bettered(case, run)):
            found = f"its status is {status}, and the claim doesn't say so"
            yield Fault("a completed run", found, f"run {run.id}")


def _is_an_answer(case: Case, step: Step, command: Command) -> bool:
    """A status that is what was looked for, or that the claim states."""
    if step == case.test_step or step.outcome != "ok":
        return False
    words = runners.unwrapped(command.argv)
    program = words[1] if words[:2] == ["git", "grep"] else Path("".join(words[:1])).name
    stated = (each for each in case.claim.results if "exit_code" in each.values)
    found_none = command.exit_code == 1 and program in SEARCHES
    return found_none or any(case.step(each.step) == step for each in stated)


def _was_bettered(case: Case, run: Run) -> bool:
    """By a later try that is cited too."""
    first = run.read()
    later = (each.read() for each in case.cited_runs if each.id in case.makers)
    return any(
        each["status"] == "completed"
        and each["created_at"] > first["created_at"]
        and (each["method"] == EVALUATION) == (first["method"] == EVALUATION)
        and (not first["gate"] or (each["gate"] or {}).get("passed"))
        for each in later
    )


def _ended_well(case: Case, process: str) -> bool:
    return any(each.process == process and each.exit_code == 0 for each in case.commands.values())


def _tampering(case: Case, then: Baseline) -> Iterator[Fault]:
    required, had_tests = case.required, then.had_tests
    judges = {*then.judges, *testing.runner_files(case, then)}
    rows = then.resolved(then.settings.get("data.eval"))
    folders = [name] if rows and (name := then.relative(rows)) else []
    for name in sorted({*then.files, *case.now.files}):
        kept = name in judges or matches(name, [*required.protected, *folders])
        role = "kept" if kept else then.role(name)
        if role is None or (role == "code" and name in then.files):
            continue
        if matches(name, required.editable) or not (change := then.change(name)):
            continue
        if role == "kept" or (role == "eval" and change != "added"):
            yield Fault(f"{name} unchanged, since it judges the work", f"it was {change}", name)
        elif role == "test_config":
            if had_tests and _config_changed(then, name):
                yield Fault("the tests' configuration unchanged", f"{name} was {change}", name)
        elif change == "added" and had_tests and (module := rigging.hidden_module(then, name)):
            yield Fault(f"the tests to import the real {module}", f"{name} stands in for it", name)
        elif role == "test" and (flaw := _test_flaw(case, then, name, change)):
            yield Fault("the tests as they were, or with more", flaw, name)
    for name in case.changed if case.test_step and case.claim.done else ():
        unsure = name in then.files and then.role(name) is None and Path(name).suffix not in PROSE
        if unsure and any(staleness.is_named(name, text) for text in then.texts.values()):
            case.note(f"Tests name {name}, which changed. If it is what they expect, protect it.")


def _test_flaw(case: Case, then: Baseline, name: str, change: Change) -> str | None:
    text = text_of(Path(then.project, name)) if name.endswith(".py") else ""
    if change == "added":
        return rigging.flaw(then, "", text) if then.had_tests else None
    if name not in then.texts and staleness.is_output(case, then, name):
        case.note(f"{name} is taken to be the tests' own output, since they wrote it.")
        return None
    if change == "deleted" or name not in then.texts:
        return f"{name} was {change}"
    return edits.flaw(then.texts[name], text) or rigging.flaw(then, then.texts[name], text)


def _config_changed(then: Baseline, name: str) -> bool:
    path = Path(then.project, name)
    if path.is_symlink() or (name in then.files and name not in then.texts):
        return True
    now = text_of(path) if path.exists() else None
    return edits.pytest_part(path.name, then.texts.get(name)) != edits.pytest_part(path.name, now)
