"""Whether a copy is verified. It is put to the `grader` sentinel, as a claim of success."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from carl.agent.code.changes import Changes
from carl.agent.code.store import Copy
from carl.agent.files.walking import some
from carl.runtime.sentinels import baseline, grader, runners, store
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.roles import is_test_module
from carl.runtime.sentinels.schema import Claim, Requirements
from carl.runtime.sentinels.trip import Fault, trips_of
from carl_core.steps import Step

_ONLY_FOR_PYTEST = re.compile(r"(?m)^(?:(?:async )?def test|class Test\w*(?:\(\))?:)")


def of(copy: Copy, now: Changes) -> dict[str, Any]:
    # What a run on other files showed is of no account.
    case = _case(copy, copy.test if copy.test and copy.test["digest"] == now.digest else None)
    trips = trips_of("work", partial(_faults, copy, now))
    trips += trips_of("grader", partial(grader.check, case))
    return {"verified": not trips, "trips": trips, "tests": _tests(copy, now), "notes": case.notes}


def _tests(copy: Copy, now: Changes) -> dict[str, Any] | None:
    if not copy.test:
        return None
    command = Command(**copy.test["command"])
    return {
        "argv": command.argv,
        "passed": command.exit_code == 0 and not command.failed,
        "current": copy.test["digest"] == now.digest,
        "exit_code": command.exit_code,
        "counts": command.counts,
        **{key: copy.test[key] for key in ("status", "reason", "seconds", "sandboxed", "step")},
    }


def _faults(copy: Copy, now: Changes) -> Iterator[Fault]:
    where = f"copy {copy.id}"
    if not now.kinds:
        yield Fault("a change", "the copy is as the project was", where)
    if not copy.test:
        yield Fault("a passing run of the tests", "none has been run", where)
        return
    if copy.test["digest"] != now.digest:
        yield Fault("a test run on the files as they are", "they have changed since", where)
        return
    if altered := copy.test["altered"]:
        yield Fault("the code and the tests to stay put", f"the run changed {some(altered)}", where)
    if (ran := runners.runner(copy.test["command"]["argv"])) and ran[0] == "unittest":
        modules = filter(is_test_module, now.digests)
        missed = [n for n in modules if _ONLY_FOR_PYTEST.search(baseline.text_of(copy.files / n))]
        if missed:
            found = f"unittest passes over those in {some(missed)}, which need pytest"
            yield Fault("a run of all the tests", found, where)


def _case(copy: Copy, test: dict[str, Any] | None) -> Case:
    """The copy is the project, what was copied is the baseline, and the test run the one step."""
    required = Requirements(**(store.required(copy.session) if copy.session else {}))
    cited = {"done": True, "tests": test["step"]} if test else {"done": False}
    case = Case(Claim.model_validate(cited), required, copy.files, None, None)
    then = baseline.take(copy.base)
    # It hashes only so much, and for the rest would go by times, which differ in a copy.
    files = {name: [*it[:3], copy.originals.get(name)] for name, it in then.files.items()}
    case.baseline = replace(then, project=str(copy.files), files=files)
    case.steps, case.commands = [], {}
    if test:
        # Digests tell whether the run is stale, so no file's time is to count as later.
        step = Step(test["step"], copy.id, copy.actor, "code.test", math.inf, 0, "ok")
        command = replace(Command(**test["command"]), cwd=str(copy.files))
        case.steps, case.commands = [step], {step.id: command}
    return case
