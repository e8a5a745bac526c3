"""Events and errors as plain lines."""

import json
from typing import Any

from carl.runtime.operation import Event
from carl_core.errors import CarlError
from carl_core.redaction import excerpt

UNSPOKEN = ("token", "text", "usage", "session")


class Narrator:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def line(self, event: Event) -> str | None:
        """None for an event that is not worth a line."""
        if event.kind in UNSPOKEN or (event.kind, event.message) == ("activity", "Thinking"):
            return None
        if event.kind == "tool_call":
            return f"> {call_line(event.data)}"
        if event.kind == "tool_result":
            return f"  {event.message}" if event.data["error"] else None
        if event.kind in ("info", "warning"):
            # Watching a run replays its log, which starts with what was said at its launch.
            if "watching" in event.data and event.message in self._said:
                return None
            self._said.add(event.message)
        return "Warning: " * (event.kind == "warning") + event.message


def call_line(call: dict[str, Any]) -> str:
    given = (f"{name}={_brief(value)}" for name, value in call["arguments"].items())
    return " ".join([call["name"].replace(".", " "), excerpt(" ".join(given), 200)]).strip()


def _brief(value: object) -> str:
    bare = isinstance(value, str) and value.split() == [value]
    return excerpt(str(value) if bare else json.dumps(value, ensure_ascii=False), 60)


def error_lines(error: CarlError) -> str:
    return f"{error.message} [{error.code}]" + (f"\n{error.hint}" if error.hint else "")


def error_value(error: CarlError) -> dict[str, Any]:
    return {"error": error.to_dict(), **error.context}
