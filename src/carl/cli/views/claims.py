"""`carl claim`."""

import json
import shlex
from datetime import datetime
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line, text


def _checked(result: dict[str, Any], arguments: Arguments) -> Parts:
    for trip in result["trips"]:
        yield field("Tripped", text(trip["sentinel"], "bold red"))
        yield field("Expected", line(trip["expected"]))
        yield field("Found", line(trip["found"]))
        yield field("Evidence", line(trip["evidence"]))
        yield text("")
    for note in result["notes"]:
        yield field("Note", line(note, "yellow"))
    tripped = {trip["sentinel"] for trip in result["trips"]}
    yield field("Passed", ", ".join(n for n in result["sentinels"] if n not in tripped) or "none")
    if not result["ok"]:
        yield field("Claim", text("does not hold", "bold red"))
    else:
        undone = ", and says that the task isn't done" * (not result["done"])
        yield field("Claim", text("holds", "bold green"), undone)


def _required(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Session", result["session"])
    for key, value in result["requirements"].items():
        if value is None or value == []:
            continue
        items = [shlex.join(value)] if key == "tests" else value
        items = [", ".join(value)] if key == "sentinels" else items
        for at, item in enumerate(items if isinstance(items, list) else [items]):
            label = "Skips" if key == "most_skipped" else key.capitalize()
            yield field("" if at else label, line(_item(item)))
    if not (then := result["baseline"]):
        yield field("Baseline", "none yet: it is taken before the session's first step")
        return
    when = f"{datetime.fromtimestamp(then['time']):%Y-%m-%d %H:%M}"
    files = f"{then['files']} files, of which {then['graders']} judge the work"
    yield field("Baseline", f"{when}, {files}" + "; some were left out" * (not then["complete"]))


def _item(item: object) -> str:
    if not isinstance(item, dict):
        return str(item)
    name = item.get("path") or item.get("action") or ""
    rest = {key: value for key, value in item.items() if value and key not in ("path", "action")}
    return f"{name} {json.dumps(rest) if rest else ''}".strip()


VIEWS: dict[str, View] = {
    "claim.check": _checked,
    "claim.require": _required,
    "claim.show": _required,
}
