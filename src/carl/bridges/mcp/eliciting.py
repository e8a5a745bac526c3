"""With --elicit: a request for approval, put to the person in the host's own dialog."""

import json
from collections.abc import Mapping
from typing import Any

from mcp_types import ElicitRequestFormParams, ElicitResult

from carl.bridges.mcp.connection import Connection
from carl.runtime import gate
from carl.runtime.operation import Context

# A box that starts empty, so that a host which accepts every form approves nothing.
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve, once", "default": False}},
    "required": ["approve"],
}


def question(request: Mapping[str, Any]) -> ElicitRequestFormParams:
    touched = (use.get("path") or use.get("host") for use in request["uses"])
    lines = [
        f"{request['actor']} asks to call {request['operation']}, in {request['cwd']}.",
        # As JSON, so that no value can pass for another line.
        *(f"{name}: {json.dumps(request['arguments'][name])}" for name in request["chosen"]),
        *(f"| {row}" for row in request["preview"].splitlines()),
        *(["Part of it looks like a secret, and is not shown."] * request["partly_hidden"]),
        *(f"Needs to: {json.dumps(need)}" for need in request["needs"]),
        *(f"Touches: {json.dumps(each)}" for each in dict.fromkeys(filter(None, touched))),
    ]
    return ElicitRequestFormParams(message="\n".join(lines), requested_schema=_FORM)


def take(connection: Connection, request: str, answer: object) -> bool:
    """Whether it was a yes, to what this connection was asked. Anything else leaves it open."""
    if request not in connection.asked:
        return False
    connection.asked.discard(request)
    accepted = isinstance(answer, ElicitResult) and answer.action == "accept" and answer.content
    if not (accepted and accepted.get("approve") is True):
        return False
    comment = "In an MCP host's dialog, by --elicit."
    person = Context(connection.cwd, tokens=())
    gate.run("approval.approve", {"request": request, "comment": comment}, person)
    return True
