"""`carl mcp serve`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line


def _served(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Served", line(result["url"] or "stdio"))
    yield field("Calls", f"{result['calls']}, on {result['connections']} connection(s)")


VIEWS: dict[str, View] = {"mcp.serve": _served}
