"""`carl ledger status`, `show`, `verify` and `export`."""

import shlex
from datetime import datetime
from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, warnings
from carl.cli.wording import counted

KEYS_FROM = {"given": "as given", "this_machine": "this machine's", "itself": "the chain's own"}


def _status(result: dict[str, Any], arguments: Arguments) -> Parts:
    last = f", the last at {_when(result['last_time'])}" if result["last_time"] else ""
    yield field("Blocks", text(f"{result['blocks']:,}", "bold"), last)
    size = result["bytes"]
    amount = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} KB"
    files = counted(result["files"], "file")
    yield field("Folder", f"{result['folder']} ({amount} in {files})")
    yield from _key_and_head(result)
    yield from warnings(result)


def _key_and_head(result: dict[str, Any]) -> Parts:
    for name in ("key", "head"):
        if result[name]:
            yield field(name.capitalize(), result[name])


def _shown(result: Any, arguments: Arguments) -> Parts:
    if isinstance(result, dict):
        yield from _block(result)
        return
    if not result:
        yield text("No blocks.")
        return
    rows = (
        (
            block["number"],
            _when(block.get("time")),
            *(block["step"].get(name) for name in ("actor", "action")),
            _outcome(block),
            str(block["step"].get("id"))[:8],
        )
        for block in result
    )
    yield from columns(("block", "time", "actor", "action", "outcome", "step"), rows)


def _block(block: dict[str, Any]) -> Parts:
    step = block["step"]
    yield field("Block", line(block["number"], "bold"), ", at ", line(_when(block.get("time"))))
    yield field("Outcome", _outcome(block))
    for name in ("actor", "action", "input", "output", "error", "details", "chain", "parent"):
        if step.get(name) not in (None, {}):
            yield field(name.capitalize(), line(step[name]))
    yield field("Step", line(step.get("id")), ", which took ", line(step.get("duration")), " s")
    for name in ("hash", "previous", "damage"):
        if block.get(name):
            yield field(name.capitalize(), line(block[name]))


def _outcome(block: dict[str, Any]) -> Text:
    outcome = block["step"].get("outcome")
    shown = line(outcome, "green" if outcome == "ok" else "red")
    return shown if block["signed"] else Text.assemble(shown, (" (bad signature)", "bold red"))


def _when(stamp: Any) -> str:
    try:
        return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S}"
    except (TypeError, ValueError, OverflowError):
        # An edited block is shown too.
        return "?"


def _verified(result: dict[str, Any], arguments: Arguments) -> Parts:
    blocks = _blocks(result)
    if result["ok"]:
        yield field("Ledger", text("intact", "bold green"), f": {blocks}")
    else:
        where = f" at block {result['first_bad']}; it holds {blocks}"
        yield field("Ledger", text("broken", "bold red"), where)
    for fault in result["faults"]:
        yield field("Fault", fault["message"])
    if result["key"]:
        yield field("Key", f"{result['key']} ({KEYS_FROM[result['key_from']]})")
    if result["head"] and result["blocks"]:
        yield field("Head", result["head"])
    if result["kept_head_found"]:
        yield field("", "The head that you kept is in the chain.")
    yield from warnings(result)


def _exported(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Wrote", f"{_blocks(result)} to {result['output']}, with its .head and .key")
    yield from _key_and_head(result)
    if not result["ok"]:
        yield field("Warning", text(f"The ledger is broken. {result['message']}", "yellow"))
    yield text("Send the key and head by another route than the file. To check it anywhere:")
    yield text(f"  carl ledger verify {shlex.quote(result['output'])} --key KEY --head HEAD")


def _blocks(result: dict[str, Any]) -> str:
    return counted(result["blocks"], "block")


VIEWS: dict[str, View] = {
    "ledger.status": _status,
    "ledger.show": _shown,
    "ledger.verify": _verified,
    "ledger.export": _exported,
}
