"""`carl trace trajectories` and `carl trace export`."""

from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word
from carl.cli.wording import moment
from carl_core.redaction import excerpt

_OUTCOMES = {True: "ok", False: "failed", None: "unjudged"}
_SPEAKERS = {"user": "Asked", "assistant": "Said", "tool": "Result"}


def _trajectories(found: Any, arguments: Arguments) -> Parts:
    if isinstance(found, dict):
        yield from _trajectory(found)
    elif not found:
        yield text("No such trajectory. Chats and sticky notes leave them.")
    else:
        headings = ("id", "time", "source", "outcome", "calls", "failures", "request")
        yield from columns(headings, map(_row, found))


def _row(it: dict[str, Any]) -> tuple[object, ...]:
    outcome, failures = word(_OUTCOMES[it["succeeded"]]), ", ".join(it["failures"])
    asked = excerpt(it["request"], 60)
    return it["id"][:8], moment(it["time"]), it["source"], outcome, it["calls"], failures, asked


def _trajectory(it: dict[str, Any]) -> Parts:
    yield field("Id", text(it["id"], "bold"), "  ", word(_OUTCOMES[it["succeeded"]]))
    by = " with ".join(filter(None, [it["actor"], it["model"]]))
    yield field("By", line(by), f", {moment(it['time'])}, {it['source']} {it['session'][:8]}")
    if it["failures"]:
        yield field("Failures", line(", ".join(it["failures"])))
    yield from (_decision(each) for each in it["decisions"] if each["message"] is None)
    for at, message in enumerate(it["messages"]):
        if said := message.get("text"):
            style = "dim" if message["role"] == "tool" else ""
            yield field(_SPEAKERS[message["role"]], line(excerpt(said, 400), style))
        yield from (_decision(each) for each in it["decisions"] if each["message"] == at)


def _decision(it: dict[str, Any]) -> Text:
    called = line(f"{it['call']['name']} {excerpt(it['call']['arguments'], 200)}")
    step = f"  step {it['step'][:8]}" if it["step"] else ""
    return field("Called", called, "  ", word(it["outcome"]), text(step, "dim"))


def _export(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Rows", f"{result['rows']} ({result['format']}), of {result['trajectories']} read")
    for reason, count in result["left_out"].items():
        yield field("Left out", f"{count}: {reason}")
    if result["output"]:
        yield field("Output", line(result["output"]))
    if up := result["upload"]:
        yield field("Uploaded", f"{up['added']} new, and {up['file']} now has {up['rows']}")
        yield field("Private", line(up["url"]))


def _held(note: dict[str, Any] | None, arguments: Arguments) -> Parts:
    yield line(f"Note {note['id'][:8]} waits for approval." if note else "It was proposed already.")


VIEWS: dict[str, View] = {
    "trace.trajectories": _trajectories,
    "trace.export": _export,
    "queue.hold": _held,
}
