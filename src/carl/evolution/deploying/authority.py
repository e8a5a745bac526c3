"""Who may change the prompt in effect. This holds whatever else the policy permits."""

from collections.abc import Mapping
from typing import Any

from carl.runtime.access.approvals import is_one_party
from carl.runtime.access.policy import autonomy
from carl.runtime.operation import Context
from carl_core.errors import Refused


def require_say(context: Context, evolution: str, kind: str) -> None:
    """To approve, reject or roll back."""
    if not context.principal.is_agent:
        return
    if autonomy.level() == "human":
        why = "The policy's autonomy level is human, so no agent decides on a prompt."
    elif kind != "task":
        why = "No agent decides on the agent's own prompts and skills."
    else:
        return
    raise Refused(
        "carl.evolve.needs_person", why, f"The person can look at `carl evolve show {evolution}`."
    )


def require_approver(context: Context, record: Mapping[str, Any]) -> None:
    require_say(context, record["run_id"], record["kind"])
    who = context.principal
    for proposer in [record["started_by"], *record.get("resumed_by", ())] if who.is_agent else ():
        label, session = proposer["label"], proposer["session"]
        if is_one_party(who, label, session):
            raise Refused(
                "carl.evolve.own_proposal",
                f"Evolution {record['run_id']} is {who.name}'s own, and a proposer never approves.",
                "The person or another agent must approve it.",
            )
