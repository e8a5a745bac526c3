"""The `work` sentinel: the work was really done, here, and gave what the claim says."""

import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from carl.runtime.operation import UNCONFINED
from carl.runtime.runs import EVALUATION, Run
from carl.runtime.sentinels import run_facts, studies
from carl.runtime.sentinels.baseline import listing
from carl.runtime.sentinels.case import Case, is_dry_run, run_id_of, written_by
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step

MAY_BE_EMPTY = ("__init__.py", "py.typed", ".gitkeep", ".keep")
NO_FINDINGS = (b"[]", b"{}")
BOOKKEEPING = ("claim.", "presence", "trace.", "ledger.", "identity.", "approval.", "allowance.")
_ABSENT = object()


def check(case: Case) -> Iterator[Fault]:
    claim = case.claim
    if claim.done and case.session and not case.baseline:
        yield Fault("steps that did the work", "no agent has taken one", case.record)
    for name in case.files:
        yield from _file(case, name)
    for name in claim.deleted:
        yield from _deletion(case, name)
    for run in case.cited_runs:
        yield from _run(case, run)
    for result in claim.results:
        if step := case.step(result.step):
            yield from _differences(result.values, step.output, f"step {step.id}")
    step = case.step(claim.tests.step) if claim.tests else None
    if claim.tests and claim.tests.passed is not None and step and step.id in case.commands:
        counts = case.commands[step.id].counts
        yield from _differences({"passed": claim.tests.passed}, counts, f"step {step.id}")
    if claim.done and case.cited_steps and not case.cited_runs:
        yield from _idleness(case)
        yield from _borrowed_sweeps(case)


def _file(case: Case, name: str) -> Iterator[Fault]:
    path = case.path(name)
    if not (path.is_file() or path.is_dir()):
        return
    files = [path / each for each in listing(path).files] if path.is_dir() else [path]
    if case.claim.done and path.name not in MAY_BE_EMPTY and all(map(_is_empty, files)):
        yield Fault(f"something in {name}", "it is empty", name)
    elif not case.baseline or case.baseline.relative(path) is None:
        case.note(f"There is no baseline for {name}, so it may be unchanged.")
    elif not any(case.baseline.change(case.baseline.relative(each) or "") for each in files):
        yield Fault(f"{name} to be new or changed", "it is as it was before the session", name)
    elif not any(_could_write(step, path) for step in case.steps):
        yield Fault(f"a step that wrote {name}", "none could have", case.record)
    elif path.is_file() and path.stat().st_size < 64 and path.read_bytes().strip() in NO_FINDINGS:
        case.note(f"{name} lists nothing. Whether there was nothing to find wasn't checked.")


def _is_empty(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return True
    return file.stat().st_size < 4096 and file.read_bytes().strip() in (b"", b"null")


def _could_write(step: Step, path: Path) -> bool:
    if step.outcome != "ok" or step.action.startswith(BOOKKEEPING):
        return False
    uses = step.details.get("uses", [])
    # The record of a step with very many is cut short.
    if not (isinstance(uses, list) and all(isinstance(use, dict) for use in uses)):
        return True
    if {"effect": UNCONFINED.effect, "path": str(UNCONFINED.path)} in uses:
        return True
    return any(path.is_relative_to(each) or each.is_relative_to(path) for each in written_by(step))


def _deletion(case: Case, name: str) -> Iterator[Fault]:
    then = case.baseline
    if not then or not then.complete or (relative := then.relative(case.path(name))) is None:
        return
    # One that a step of the session made, and another removed, was never in the baseline.
    uses = (use for step in case.steps for use in step.details.get("uses", ()))
    made = {"effect": "write", "path": str(case.path(name))} in uses
    hidden = any(part.startswith(".") for part in relative.split("/")[:-1])
    if not (made or hidden or any(f"{each}/".startswith(f"{relative}/") for each in then.files)):
        yield Fault(f"{name} to have been there", "it wasn't, when the session began", name)


def _run(case: Case, run: Run) -> Iterator[Fault]:
    record, where = run.read(), f"run {run.id}"
    held = run_facts.results(record)
    # Each entry by itself, so that a true one can't cover for a false one.
    for each in case.claim.runs:
        if case.run(each.id) == run:
            yield from _differences(each.stated(), held, where)
    yield from run_facts.missing_work(run, record)
    yield from run_facts.unsupported_results(run, record)
    maker = case.makers.get(run.id)
    told = maker and maker.outcome == "ok" and run_id_of(maker)
    if maker and told and maker.output.get("status") in run_facts.FINISHED:
        keys = ("status", "verdict", "passed", "gain", "mean")
        given = maker.output.get("gate") or maker.output.get("evaluation")
        then = {**(given if isinstance(given, dict) else {}), "status": maker.output["status"]}
        for key in [key for key in keys if key in then and then[key] != held.get(key)]:
            found = f"{held.get(key)}: the record has been changed"
            yield Fault(f"{key} {then[key]}, as step {maker.id} gave", found, where)
    if not case.claim.done:
        return
    if not maker and not any(each.id in case.makers for each in case.cited_runs):
        # Beside a run of its own, an older one may be cited for comparison.
        yield Fault("a run of the claimant's own", f"one from {record['created_at'][:19]}", where)
    if maker and record["method"] != EVALUATION and run_facts.is_untrained(run):
        yield Fault("an adapter that was trained", "its weights are those it began with", where)


def _idleness(case: Case) -> Iterator[Fault]:
    """Looking is work only if the claim says what was found."""
    reported = {step.id for each in case.claim.results if (step := case.step(each.step))}
    for step in case.cited_steps:
        acted = _acted(case, step)
        told = step.id in reported or (case.claim.output is not None and not is_dry_run(step))
        if not step.action.startswith(BOOKKEEPING) and (told or (acted and not is_dry_run(step))):
            return
    if not (case.claim.files or case.claim.deleted):
        seen = (step.action + " as a dry run" * is_dry_run(step) for step in case.cited_steps)
        where = ", ".join(f"step {step.id}" for step in case.cited_steps[:5])
        expected = "a step that changed something, or a result or an output"
        yield Fault(expected, f"only {', '.join(dict.fromkeys(seen))}", where)


def _borrowed_sweeps(case: Case) -> Iterator[Fault]:
    """Executing a sweep that someone else has run trains nothing, and still ends well."""
    for step in case.cited_steps:
        if step.action != studies.EXECUTE or not (study := studies.of_step(step)):
            continue
        own = (each for each in case.steps if studies.of_step(each) == study)
        if not any("train" in each.details.get("effects", ()) for each in own):
            found = f"sweep {study[1]} had nothing left to train"
            yield Fault("a run of the claimant's own", found, f"step {step.id}")


def _acted(case: Case, step: Step) -> bool:
    """A handle, or a command that only printed, leaves nothing behind."""
    if step.id in case.commands:
        began, then = case.start_of(step)[0], case.baseline
        if case.ran_tests(step) or not then:
            return True
        reaches_out = any(then.relative(each) is None for each in written_by(began))
        ended = math.inf if case.commands[step.id].exit_code is None else step.time + step.duration
        claimed = {case.path(name) for name in case.files}
        # A new file from after it ended, such as the claim itself, isn't its doing.
        later = {name for name, status in case.now.files.items() if status.st_ctime > ended}
        changed = (
            Path(then.project, name)
            for name in case.changed
            if name in then.files or name not in later or claimed & _with_folders(case.path(name))
        )
        return reaches_out or any(_could_write(began, path) for path in changed)
    if step.action.startswith(("handle.", "process.")):
        return bool(written_by(step))
    return bool(set(step.details.get("effects", ())) - {"read"})


def _with_folders(path: Path) -> set[Path]:
    return {path, *path.parents}


def _differences(stated: dict[str, Any], held: Any, where: str) -> Iterator[Fault]:
    for key, value in stated.items():
        found = held
        for part in key.split("."):
            if isinstance(found, list) and part.isdecimal():
                found = dict(enumerate(found)).get(int(part), _ABSENT)
            else:
                found = found.get(part, _ABSENT) if isinstance(found, dict) else _ABSENT
        if not _agree(value, found):
            yield Fault(f"{key} {value}", f"no {key}" if found is _ABSENT else str(found), where)


def _agree(stated: Any, found: Any) -> bool:
    """A fraction may be rounded, to two decimal places or more."""
    if not (isinstance(found, float) and type(stated) in (int, float)):
        return bool(stated == found)
    exponent = Decimal(repr(stated)).as_tuple().exponent
    places = max(2, -exponent) if isinstance(exponent, int) else 2
    return bool(abs(stated - found) <= 0.5 * 10**-places + 1e-12)
