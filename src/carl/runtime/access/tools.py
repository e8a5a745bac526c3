"""The operations that are worth showing to someone: those that they may be able to call."""

from itertools import product

from carl.runtime.access import places
from carl.runtime.access.policy import cedar, store
from carl.runtime.index import OPERATIONS
from carl.runtime.operation import EFFECTS, Use
from carl.runtime.principal import Principal

HOST_CALL = "host.call"
"""Stands for a tool of another agent's host, and only that host's adapter can make it."""


def visible_tools(principal: Principal) -> list[str]:
    if not principal.project:
        return list(OPERATIONS)
    policy, seen = store.in_force(), places.Places(principal.project)
    held = [name for name, entry in OPERATIONS.items() if entry.for_agents and principal.can(name)]
    held = [name for name in held if name != HOST_CALL]

    def is_possible(name: str) -> bool:
        # Effects follow from arguments, so only a policy that refuses every one hides a tool.
        only = OPERATIONS[name].effect
        uses = (
            Use(*each) for each in product([only] if only else EFFECTS, [principal.project, None])
        )
        return any(
            cedar.decide(
                policy,
                principal,
                name,
                use,
                seen.target(use),
                has_allowance=True,
            ).verdict
            != "deny"
            for use in uses
        )

    return list(filter(is_possible, held))
