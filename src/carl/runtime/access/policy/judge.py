"""The policy in force, as it bears on one call."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from carl.runtime.access import wording
from carl.runtime.access.places import Places
from carl.runtime.access.policy import store
from carl.runtime.operation import Use
from carl.runtime.principal import Principal
from carl_core.errors import Refused

if TYPE_CHECKING:
    from carl.runtime.access.policy.cedar import Decision, Likeness

# No policy keeps the person from mending it, from reading the record, or from stopping an agent.
WAYS_OUT = (
    *("ledger.policy.show", "ledger.policy.check", "ledger.policy.set"),
    *("ledger.status", "ledger.show", "ledger.verify", "trace.list", "trace.show"),
    *("identity.list", "identity.revoke", "allowance.revoke", "run.stop"),
)


class Judge:
    def __init__(
        self, policy: store.Policy, principal: Principal, name: str, project: Path, tool: str = ""
    ) -> None:
        self.policy, self._principal, self._name, self._tool = policy, principal, name, tool
        self._places = Places(project)
        self._alike: dict[object, Decision] = {}

    def decide(self, use: Use, *, has_allowance: bool = False) -> "Decision":
        from carl.runtime.access.policy.cedar import decide

        asked = (self.policy, self._principal, self._name, use, self._places.target(use))
        return decide(*asked, has_allowance=has_allowance, tool=self._tool)

    def enforce(self, use: Use, *, has_allowance: bool = False) -> "Decision":
        """As `decide`, but a denial is raised."""
        decision = self.decide(use, has_allowance=has_allowance)
        if decision.verdict != "deny":
            return decision
        why = f"the rule {', '.join(decision.rules)} forbids" if decision.rules else None
        raise Refused(
            "carl.policy.denied",
            f"{self._principal.name} may not {self.words(use)}: "
            f"{why or 'no rule of the policy permits'} it.",
            "`carl ledger policy show` prints the policy.",
        )

    def decide_for_file(self, use: Use) -> "Decision":
        """As `decide`, and quick enough for every file of a project."""
        kind = (use.effect, self._likeness.of(self._places.target(use)))
        if kind not in self._alike:
            self._alike[kind] = self.decide(use)
        return self._alike[kind]

    @cached_property
    def _likeness(self) -> "Likeness":
        from carl.runtime.access.policy.cedar import Likeness

        return Likeness(
            self.policy, self._name, self._tool, self._principal.name, self._principal.session or ""
        )

    def words(self, use: Use) -> str:
        words = wording.in_words(use, self._places.target(use))
        return f"use {self._tool} to {words}" if self._tool else words


def judge_for(principal: Principal, name: str, project: Path, tool: str = "") -> Judge | None:
    """None if there is nothing to ask, which keeps Cedar off a person's light commands."""
    if not principal.is_agent and name in WAYS_OUT:
        return None
    policy = store.in_force()
    is_ruled = policy.file or principal.is_agent
    return Judge(policy, principal, name, project, tool) if is_ruled else None
