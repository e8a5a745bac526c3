"""`carl mcp add`, `list`, `remove` and `call`."""

import shlex
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl_core.redaction import excerpt

Result = dict[str, Any]
SCOPES = {"project": "this project", "user": "all your projects"}


def _server(server: Result, *, whole: bool) -> Parts:
    yield field("Server", line(server["name"], "bold"), f", for {SCOPES[server['scope']]}")
    yield field("Is", line(server["url"] or shlex.join(server["command"])))
    if server["given"]:
        yield field("Secrets", line(", ".join(server["given"])))
    for file in server["edited"] if not all(it["ask"] for it in server["tools"]) else ():
        again = f"{file} has changed, so every call asks until `carl mcp add {server['name']}`."
        yield field("Warning", line(again, "yellow"))
    if not whole:
        rows = (
            [it["name"], _asks(it), excerpt(" ".join(it["description"].split()), 70)]
            for it in server["tools"]
        )
        yield from columns(["tool", "the agent", "the server says"], rows)
        return
    for tool in server["tools"]:
        yield field("Tool", line(tool["name"], "bold"), f" ({_asks(tool)})")
        for row in tool["description"].splitlines():
            yield field("", text("│ ", "dim"), line(row))
        yield field("", line(tool["schema"], "dim"))


def _asks(tool: Result) -> str:
    return "asks first" if tool["ask"] else "doesn't ask"


def _added(server: Result, arguments: Arguments) -> Parts:
    yield from _server(server, whole=False)
    if server["changed"]:
        yield field("Changed", line(", ".join(server["changed"]), "yellow"))
    yield text(f"`carl mcp list {server['name']}` shows all that the model is told.", "dim")


def _listed(servers: list[Result], arguments: Arguments) -> Parts:
    for at, server in enumerate(servers):
        if at:
            yield text("")
        yield from _server(server, whole=bool(arguments.get("name")))
    if not servers:
        yield text("No servers. Add one with `carl mcp add NAME -- COMMAND`, or with --url.")


def _removed(result: Result, arguments: Arguments) -> Parts:
    yield text(f"Removed {result['name']} from {SCOPES[result['scope']]}.")


def _called(result: Result, arguments: Arguments) -> Parts:
    if result["text"]:
        yield text(result["text"])
    if "structured" in result:
        yield line(result["structured"])
    for image in filter(None, [result.get("image"), *result.get("more_images", ())]):
        size = f"{image['width']} by {image['height']}"
        yield field("Image", f"{size}. `carl handle write {image['handle']} FILE` saves it.")


VIEWS: dict[str, View] = {
    "mcp.add": _added,
    "mcp.list": _listed,
    "mcp.remove": _removed,
    "mcp.call": _called,
}
