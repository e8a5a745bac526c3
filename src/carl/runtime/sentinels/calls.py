"""The `calls` sentinel: the required calls happened, in order, and ended well."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from carl.runtime.sentinels.case import Case, is_dry_run
from carl.runtime.sentinels.schema import Call
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step


def check(case: Case) -> Iterator[Fault]:
    if not case.claim.done:
        return
    done, before = 0, ""
    for call in case.required.calls:
        tried = {at: s for at, s in enumerate(case.steps) if fnmatchcase(s.action, call.action)}
        flaws = {at: _flaw(case, call, step) for at, step in tried.items()}
        good = [at for at, flaw in flaws.items() if not flaw]
        if later := [at for at in good if at >= done]:
            done, before = later[0] + 1, f" after {call.action}"
            continue
        given = f" with {json.dumps(call.arguments)}" * bool(call.arguments)
        expected = f"a call of {call.action}{given}{before}"
        if not tried:
            yield Fault(expected, "none", case.record)
        else:
            nearest = max(good or tried)
            yield Fault(expected, flaws[nearest] or "only before it", f"step {tried[nearest].id}")


def _flaw(case: Case, call: Call, step: Step) -> str | None:
    if step.outcome != "ok":
        return f"a call whose outcome was {step.outcome}"
    # 3 is a full result with a gate's no, which `verdict` is there to judge.
    code = step.details.get("exit_code", 0)
    if code not in (0, 3) and not case.only_rows_failed(step):
        return f"a call that ended with status {code}"
    if (command := case.commands.get(step.id)) and command.exit_code:
        return f"a command that ended with status {command.exit_code}"
    if is_dry_run(step) and not call.arguments.get("dry_run"):
        return "a dry run"
    given = step.input if isinstance(step.input, dict) else {}
    for key, wanted in call.arguments.items():
        if not _same(case, given.get(key), wanted):
            return f"a call whose {key} was {json.dumps(given.get(key))}"
    return None


def _same(case: Case, given: Any, wanted: Any) -> bool:
    both_text = isinstance(given, str) and isinstance(wanted, str) and "\0" not in given + wanted
    return bool(given == wanted or (both_text and case.path(given) == case.path(wanted)))
