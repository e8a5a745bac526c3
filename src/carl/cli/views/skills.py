"""`carl skill`."""

from typing import Any

from carl.cli.views.files import notes
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text


def _listed(skills: list[dict[str, Any]], arguments: Arguments) -> Parts:
    rows = ([each["name"], each["scope"], each["description"]] for each in skills)
    yield from columns(["skill", "from", "description"], rows)


def _loaded(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield text(result["text"].removesuffix("\n"))
    if result.get("files"):
        yield text("")
        yield field("Files", line(", ".join(result["files"])))
    if result.get("next"):
        yield text(f"[… go on with --start {result['next']}]", "dim")
    if "notes" in result:
        yield from notes(result)


VIEWS: dict[str, View] = {"skill.list": _listed, "skill.load": _loaded}
