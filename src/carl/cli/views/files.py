"""`carl file`."""

from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, columns, line, text

Result = dict[str, Any]
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def notes(result: Result) -> Parts:
    return (line(each, "yellow") for each in result["notes"])


def _listed(result: Result, arguments: Arguments) -> Parts:
    if files := result["files"]:
        yield from columns(["bytes", "path"], ([f"{f['size']:,}", f["path"]] for f in files))
    else:
        yield text("No files.")
    yield from notes(result)


def _read(result: Result, arguments: Arguments) -> Parts:
    lines = result["text"].removesuffix("\n").split("\n") if result["text"] else []
    width = len(str(result["start"] + len(lines) - 1))
    for number, each in enumerate(lines, result["start"]):
        yield Text.assemble((f"{number:>{width}}  ", "dim"), text(each))
    if result["next"]:
        yield text(f"[… go on with --start {result['next']}]", "dim")
    yield from notes(result)


def _found(result: Result, arguments: Arguments) -> Parts:
    for each in result["matches"]:
        yield Text.assemble(line(f"{each['path']}:{each['line']}: ", "cyan"), text(each["text"]))
    if not result["matches"]:
        yield text("No matches.")
    yield from notes(result)


def diff_lines(diff: str) -> Parts:
    return (text(each, _DIFF_STYLES.get(each[:1], "")) for each in diff.split("\n"))


def _edited(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Edited {result['file']}.")
    yield from diff_lines(result["diff"])


def _written(result: Result, arguments: Arguments) -> Parts:
    verb = "Replaced" if result["replaced"] else "Wrote"
    yield line(f"{verb} {result['file']} ({result['size']:,} bytes).")


VIEWS: dict[str, View] = {
    "file.list": _listed,
    "file.read": _read,
    "file.search": _found,
    "file.edit": _edited,
    "file.write": _written,
}
