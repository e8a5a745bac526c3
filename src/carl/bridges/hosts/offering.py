"""Operations as another host's tools."""

import asyncio
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

from carl.bridges import guests
from carl.bridges.hosts.identity import Agent, invalid
from carl.runtime import trust
from carl.runtime.access import tokens
from carl.runtime.access.tools import visible_tools
from carl.runtime.operation import Context
from carl_core.errors import Refused


def offers(agent: Agent, can: Sequence[str]) -> list[guests.Offer]:
    """Each pattern must give some, so that no tool is missing in silence."""
    for pattern in can:
        if guests.operations(agent.token, [pattern]):
            continue
        for_agents = fnmatch.filter(visible_tools(tokens.verify(agent.token)), pattern)
        if {*for_agents} - {*guests.NOT_FOR_GUESTS} and not trust.is_trusted(agent.project):
            raise Refused(
                "carl.trust.read_only",
                f"{agent.project} isn't trusted, so '{pattern}' can't be offered there.",
                "Run `carl trust acknowledge` in it.",
            )
        raise invalid(
            f"'{pattern}' names nothing that an agent in another host may call.",
            "Leave it out, or see `carl ledger policy show`.",
        )
    return guests.offered(agent.token, can)


def call(agent: Agent, offer: guests.Offer, arguments: Mapping[str, Any]) -> guests.Reply:
    return guests.call(offer.operation, arguments, Context(agent.project, tokens=(agent.token,)))


async def acall(agent: Agent, offer: guests.Offer, arguments: Mapping[str, Any]) -> guests.Reply:
    context = Context(agent.project, tokens=(agent.token,))
    try:
        return await asyncio.to_thread(guests.call, offer.operation, arguments, context)
    except asyncio.CancelledError:
        context.stop_requested = True
        raise
