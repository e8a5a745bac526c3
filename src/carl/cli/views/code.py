"""`carl code`."""

import shlex
import time
from typing import Any

from carl.cli.views import files
from carl.cli.views.files import diff_lines, notes
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import counted

Result = dict[str, Any]


def _started(result: Result, arguments: Arguments) -> Parts:
    if result["changed"]:
        yield field("Copy", result["copy"], " is still open. `--fresh` makes another.")
        yield field("Changed", line(", ".join(result["changed"])))
    else:
        count = result["copied"]
        yield field("Copy", result["copy"], f", of {counted(count, 'file')}")
    if "folder" in result:
        yield field("Folder", line(result["folder"]))
    yield from notes(result)


def _read(result: Result, arguments: Arguments) -> Parts:
    return files.VIEWS["file.list" if "files" in result else "file.read"](result, arguments)


def _edited(result: Result, arguments: Arguments) -> Parts:
    if result["diff"] or not result["notes"]:
        yield line(f"Edited {result['path']} in copy {result['copy']}.")
    yield from diff_lines(result["diff"])
    yield from notes(result)


def _written(result: Result, arguments: Arguments) -> Parts:
    verb = "Deleted" if result["deleted"] else "Replaced" if result["replaced"] else "Wrote"
    yield line(f"{verb} {result['path']} in copy {result['copy']}.")


def _tests(tests: Result | None) -> Parts:
    if not tests:
        yield field("Tests", "not run")
        return
    counted = ", ".join(f"{count} {kind}" for kind, count in tests["counts"].items())
    said = text(counted or f"exit code {tests['exit_code']}", "green" if tests["passed"] else "red")
    where = "" if tests["sandboxed"] else ", with no sandbox"
    stale = "" if tests["current"] else ", before the last change"
    yield field("Tests", said, f" in {tests['seconds']:.1f} s{where}{stale}")
    yield field("", line(shlex.join(tests["argv"]), "dim"))
    if tests["reason"]:
        yield field("", tests["reason"])


def _verdict(result: Result) -> Parts:
    state = ("verified", "bold green") if result["verified"] else ("not verified", "bold red")
    yield field("Copy", f"{result['copy']} is ", text(*state))
    for trip in result["trips"]:
        yield field("", line(f"Expected {trip['expected']}; {trip['found']}."))
    yield from notes(result)


def _tested(result: Result, arguments: Arguments) -> Parts:
    if result["output"]:
        yield text(result["output"].replace("\r\n", "\n").rstrip() + "\n")
    yield from _tests(result)
    yield from _verdict(result)


def _diff(result: Result, arguments: Arguments) -> Parts:
    if result["diff"]:
        yield from diff_lines(result["diff"].replace("\r\n", "\n"))
    yield from _files(result)
    yield from _tests(result["tests"])
    yield from _verdict(result)
    if result["applied"]:
        yield field("", "It has been applied.")
    elif result["files"]:
        yield field("Apply", f"carl code apply {result['copy']} --digest {result['digest']}")


def _files(result: Result) -> Parts:
    return (field(each["change"].capitalize(), line(each["path"])) for each in result["files"])


def _applied(result: Result, arguments: Arguments) -> Parts:
    if result["already"]:
        yield text(f"Copy {result['copy']} has been applied already, so nothing was changed.")
        return
    yield from _files(result)
    yield text(f"Applied copy {result['copy']}.")
    if merged := ", ".join(result["merged"]):
        yield line(f"Merged with your own edits, and not tested so: {merged}.", "yellow")
    if not result["verified"]:
        yield text(f"It wasn't verified. `carl code diff {result['copy']}` says why.", "yellow")


def _listed(copies: list[Result], arguments: Arguments) -> Parts:
    if not copies:
        yield text("No copies. `carl code start` makes one.")
        return
    rows = (
        [
            each["copy"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["created_at"])),
            each["actor"],
            str(each["changed"]),
            "applied" if each["applied"] else "open",
        ]
        for each in copies
    )
    yield from columns(["copy", "made", "by", "changed", "state"], rows)


def _discarded(result: Result, arguments: Arguments) -> Parts:
    yield text(f"Discarded copy {result['copy']}.")


VIEWS: dict[str, View] = {
    "code.start": _started,
    "code.read": _read,
    "code.search": files.VIEWS["file.search"],
    "code.edit": _edited,
    "code.write": _written,
    "code.test": _tested,
    "code.diff": _diff,
    "code.apply": _applied,
    "code.list": _listed,
    "code.discard": _discarded,
}
