"""Which faults are the agent's own, and so whether a trajectory succeeded."""

from collections.abc import Sequence
from typing import Protocol

from carl.agent.catalogue import FIND

NO_REPORT = "carl.agent.no_report"
REPORT_REFUSED = "carl.agent.report_refused"
NO_PROGRESS = "carl.agent.no_progress"

_OTHERS_DOING = (
    *("carl.approval.", "carl.budget.", "carl.consent.", "carl.identity.", "carl.trust."),
    *("carl.gate.tier_required", "carl.queue.waiting", "carl.interrupted", "carl.killed"),
    *("carl.internal", "carl.io.", "carl.database.", "carl.ledger.", "carl.format.", "carl.extra."),
    *("carl.llm.", "carl.camp.", "carl.governor.", "carl.tool.timeout", "carl.policy.broken"),
    *("carl.hook.failed", "carl.hook.invalid"),
)
_CIRCUMSTANCES = (".unreachable", ".unavailable", ".busy", ".out_of_memory", ".gate_failed")


class Call(Protocol):
    @property
    def operation(self) -> str | None: ...
    @property
    def outcome(self) -> str: ...
    @property
    def code(self) -> str | None: ...


def fault_of(call: Call) -> str | None:
    """The kind of its failure, unless it went well or the agent could have done no better."""
    code = call.code
    if not code or code.startswith(_OTHERS_DOING) or code.endswith(_CIRCUMSTANCES):
        return None
    return code


def was_hindered(calls: Sequence[Call]) -> bool:
    return any(each.code and not fault_of(each) for each in calls)


def verdict(stop: str | None, calls: Sequence[Call]) -> tuple[bool | None, str | None]:
    """Whether it succeeded, and the failure that its ending is. With no `stop`, it was cut off."""
    if stop is None:
        return None, None
    tried = [each for each in calls if each.outcome != "not_run" and each.operation != FIND.name]
    blamed = bool(tried and fault_of(tried[-1]))
    if stop == "error":
        return (False if blamed else None), None
    if stop == "done":
        # A call that failed is made good by a later one that didn't.
        settled = not tried or tried[-1].outcome == "ok"
        return (True if settled else False if blamed else None), None
    if was_hindered(tried[-1:]) and stop in ("denials", "stuck", "repeating", "no_report"):
        return None, None
    return False, f"carl.agent.{stop}"
