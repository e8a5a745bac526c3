"""The `state` sentinel: the claimed state exists."""

import os
from collections.abc import Iterator

from carl.runtime.sentinels import run_facts
from carl.runtime.sentinels.case import Case, run_id_of
from carl.runtime.sentinels.trip import Fault
from carl_core.hashing import hash_file


def check(case: Case) -> Iterator[Fault]:
    claim = case.claim
    for name in case.files:
        if not (case.path(name).is_file() or case.path(name).is_dir()):
            yield Fault(f"the file {name}", "no such file", name)
    for file in claim.files:
        if file.sha256 and (path := case.path(file.path)).exists():
            found = hash_file(path) if path.is_file() else "not a file"
            if found != file.sha256:
                yield Fault(f"the SHA-256 {file.sha256}", found, file.path)
    for name in claim.deleted:
        if os.path.lexists(case.project / name):
            yield Fault(f"{name} to be gone", "it is still there", name)
    made = [made for step in case.cited_steps if (made := run_id_of(step))]
    for reference in (*(run.id for run in claim.runs), *made):
        if not case.run(reference):
            yield Fault(f"the run {reference}", "no one such run in this project", case.record)
    for run in case.cited_runs:
        yield from run_facts.missing_parts(run, run.read())
    if claim.done and case.required.verdict:
        yield from _verdict(case)


def _verdict(case: Case) -> Iterator[Fault]:
    wanted, found = case.required.verdict, []
    for run in case.cited_runs:
        if run.id not in case.makers:
            found.append(f"Run {run.id} is not the claimant's.")
            continue
        gate = run.read()["gate"]
        no_worse = gate and gate["no_worse"] and not gate["after"]["collapsed"]
        if gate and (gate["passed"] or (wanted == "no_worse" and no_worse)):
            return
        if not gate:
            found.append(f"Run {run.id} has no verdict.")
        elif gate["verdict"] == "better":
            found.append(f"Run {run.id} scored higher, but failed its gate.")
        else:
            found.append(f"Run {run.id} is {gate['verdict']}.")
        found += gate["reasons"] if gate else []
    where = ", ".join(f"run {run.id}" for run in case.cited_runs) or case.record
    expected = "a run that " + ("passed its gate" if wanted == "better" else "is shown no worse")
    yield Fault(expected, " ".join(found) or "no run is cited", where)
