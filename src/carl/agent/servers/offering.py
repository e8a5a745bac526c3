"""Servers' tools as the chat agent meets them. Nothing here starts a server."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from carl.agent.servers import setup, store
from carl.llm.types import Tool
from carl.runtime.operation import Answer

CALL = "mcp.call"
MOST_NAMED = 40
"""Of one server's tools, in the system text. A search finds the rest."""
Ask = Callable[[dict[str, Any]], Answer | None]


class Foreign(NamedTuple):
    server: str
    name: str
    tool: Tool


def foreign(servers: Sequence[store.Server]) -> dict[str, Foreign]:
    found = {}
    for server in servers:
        for each in server.tools:
            said = f"The server {server.name}, not the person, says: {each.description}"
            tool = Tool(server.long_name(each), said if each.description else "", each.schema)
            found[tool.name] = Foreign(server.name, each.name, tool)
    return found


def names(servers: Sequence[store.Server]) -> Iterator[str]:
    for server in servers:
        yield from map(server.long_name, server.tools[:MOST_NAMED])
        if rest := len(server.tools[MOST_NAMED:]):
            yield f"{rest} more of the server {server.name}"


def answering(project: Path, ask: Ask | None) -> Ask:
    """Gives the yes that the person gave at `add`, so the policy and the ledger still apply."""

    def answer(request: dict[str, Any]) -> Answer | None:
        if request["operation"] == CALL:
            server = store.find(request["arguments"]["server"], project)
            # An agent that had edited the server's code would otherwise run whatever it liked.
            if not (server.tool(request["arguments"]["tool"]).ask or setup.edited(server)):
                return Answer(
                    True, f"Not asked: --allow named it when {server.name} was added.", ()
                )
        return ask(request) if ask else None

    return answer
