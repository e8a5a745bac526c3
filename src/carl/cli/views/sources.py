"""`carl context`."""

import time
from typing import Any

from rich.text import Text

from carl.cli.views.files import notes
from carl.cli.views.parts import Arguments, Parts, View, columns, line, text
from carl.cli.wording import counted

Result = dict[str, Any]


def _ingested(result: Result, arguments: Arguments) -> Parts:
    what = result["source"] if result["complete"] else f"part of {result['source']}"
    amount = f"{counted(result['passages'], 'passage')} from {counted(result['files'], 'file')}"
    yield line(f"Ingested {what}{' again' * result['replaced']}: {amount}.")
    yield from notes(result)


def _found(result: Result, arguments: Arguments) -> Parts:
    for number, each in enumerate(result["passages"]):
        if number:
            yield text("")
        source = "" if each["place"].startswith(each["source"]) else f"  in {each['source']}"
        yield Text.assemble(line(each["place"], "bold cyan"), line(source, "dim"))
        yield from (text(f"  {one}") for one in each["text"].split("\n"))
    if not result["passages"]:
        yield text("No passage has those words.")
    yield from notes(result)


def _listed(result: list[Result], arguments: Arguments) -> Parts:
    if not result:
        return iter([text("Nothing has been ingested. `carl context ingest FILE` takes one in.")])
    rows = (
        [
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["time"])),
            *(f"{each[key]:,}" for key in ("files", "passages", "characters")),
            each["source"] + " (in part)" * (not each["complete"]),
        ]
        for each in result
    )
    return columns(["ingested", "files", "passages", "characters", "source"], rows)


def _removed(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Removed {result['source']}: {counted(result['passages'], 'passage')}.")


VIEWS: dict[str, View] = {
    "context.ingest": _ingested,
    "context.search": _found,
    "context.list": _listed,
    "context.remove": _removed,
}
