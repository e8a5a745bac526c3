"""`carl queue` and `carl heartbeat`."""

import time
from typing import Any

from carl.cli.views.access import request_in_full
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word
from carl.cli.views.sessions import dollars
from carl.cli.wording import counted, duration, log_line, moment
from carl_core.redaction import excerpt

Note = dict[str, Any]


def _notes(found: Any, arguments: Arguments) -> Parts:
    listed = found if isinstance(found, list) else [found]
    rows = [
        (it["id"][:8], word(it["status"]), it["priority"], excerpt(it["content"], 200))
        for it in listed
    ]
    if not rows:
        narrowed = arguments.get("status") or arguments.get("since")
        yield text("None." if narrowed else 'No notes. Leave one with `carl queue add "…"`.')
        return
    heading, *lines = columns(("id", "status", "priority", "note"), rows)
    yield heading
    for note, row in zip(listed, lines, strict=True):
        yield row
        if note["status"] != "archived" and note["result"]:
            yield field("", line(excerpt(note["result"]["summary"], 300), "dim"))
    if isinstance(found, list) and any(each["result"] for each in listed):
        yield text("`carl queue show ID` has the rest.", "dim")


def _note(note: Note, arguments: Arguments) -> Parts:
    result, work = note["result"] or {}, note["work"] or {}
    state = f" for its {note['waiting']['for']}" if note["waiting"] else ""
    state += f", at {work['stage']}" if note["status"] == "processing" and "stage" in work else ""
    yield field("Note", text(note["id"], "bold"), "  ", word(note["status"]), state)
    yield from _quoted("", note["content"])
    spent = (
        f"{duration(note['seconds']) if note['seconds'] else '0 s'} of {note['max_minutes']:g} min"
    )
    spent += f", {dollars(note['cost_usd'])} of ${note['max_budget_usd']}"
    yield field("Left by", line(note["author"]), f", {moment(note['created'])}. Used {spent}.")
    if result:
        yield field("Question" if state.endswith("answer") else "Result", line(result["summary"]))
    if request := (note["waiting"] or {}).get("request"):
        yield text("")
        yield from request_in_full(request, arguments)
    yield from _commands(result.get("steps") or work.get("steps") or [])
    yield from _supervised(result, work)
    if note["hint"]:
        yield field("Now", line(note["hint"]))
    if arguments.get("log"):
        yield text("")
        yield from (line(log_line(each)) for each in note["log"])
    elif note["status"] == "processing" and note["log"]:
        yield field("Latest", line(log_line(note["log"][-1])))


def _commands(steps: list[dict[str, Any]]) -> Parts:
    from carl.cli.render import VIEWS as EVERY_VIEW

    for step in steps:
        yield text("")
        yield field(step["status"].capitalize(), line(step["command"], "bold"))
        if step.get("whole"):
            yield from EVERY_VIEW[step["operation"]](step["result"], step["arguments"])
        elif "result" in step:
            yield line(excerpt(line(step["result"]).plain, 2000))


def _supervised(result: dict[str, Any], work: dict[str, Any]) -> Parts:
    if "rounds" not in work:
        return
    yield text("")
    yield field("Goal", line(work["goal"]))
    for asked in (each for each in work["questions"] if each["answer"]):
        yield field("Asked", line(asked["text"]), " ", line(asked["answer"], "bold"))
    for round in work["rounds"]:
        yield from _round(round)
    for milestone in work["plan"]:
        yield field("To do", line(milestone["title"]), text(f"  {milestone['worker']}", "dim"))
    yield from (field("Guess", line(each)) for each in work["guesses"])
    if result.get("report"):
        yield text("")
        yield from _quoted("Report", result["report"])
        yield field(
            "", text("The model wrote that. What is under Checked is from the record.", "dim")
        )
    yield from (field("Next", line(each)) for each in result.get("next", ()))


def _round(round: dict[str, Any]) -> Parts:
    labels = {"checked": "Checked", "tripped": "Tripped", "no_progress": "Stalled"}
    colour = {"checked": "green", "tripped": "red"}.get(round["outcome"], "yellow")
    milestone = round["milestone"]
    where = f"  {milestone['worker']}, `carl session show {round['session'][:8]}`"
    label = labels.get(round["outcome"], "Begun")
    label = "Looked" if label == "Checked" and round["only_looked"] else label
    yield field(label, line(milestone["title"], f"bold {colour}"), text(where, "dim"))
    for trip in round["trips"][:3]:
        yield field("", line(f"Expected {trip['expected']}. Found: {trip['found']}"))
    yield from (field("", line(each["text"])) for each in round["evidence"])
    for command in dict.fromkeys(each["command"] for each in round["evidence"]):
        yield field("", line(f"`{command}`", "dim"))
    yield from (field("Caveat", line(each, "yellow")) for each in round["caveats"])


def _quoted(label: str, words: str) -> Parts:
    """Behind a bar, so that no line of it can pass for a field."""
    for at, each in enumerate(words.splitlines()):
        yield field("" if at else label, text("│ ", "dim"), line(each))


def _counts(counts: dict[str, int], arguments: Arguments) -> Parts:
    yield text(_counted(counts) or "No notes.")


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def _cleared(result: dict[str, int], arguments: Arguments) -> Parts:
    count = result["archived"]
    yield text(f"Archived {counted(count, 'note')}. `carl queue list --all` shows them.")


def _worked(result: dict[str, Any], arguments: Arguments) -> Parts:
    count = len(result["worked"])
    yield text(f"Worked on {counted(count, 'note')}.")
    yield field("Queue", _counted(result["notes"]) or "empty")


def _heartbeat(found: dict[str, Any], arguments: Arguments) -> Parts:
    for each in found["heartbeats"]:
        doing = f"on note {each['note'][:8]}" if each["note"] else "idle"
        lasting = ", until the queue is empty" * each["until_empty"]
        since = duration(time.time() - each["started"])
        yield field(
            "Heartbeat", word("running"), f" for {since} as process {each['pid']}, {doing}{lasting}"
        )
    if not found["heartbeats"]:
        state = "has ended: nothing is left to do" if found.get("started") else "not running"
        state = "stopped" if found.get("stopped") else state
        yield field("Heartbeat", state, ". `carl heartbeat start` starts one." * found["due"])
    yield field("Queue", _counted(found["notes"]) or "empty")
    if found.get("started") and found["running"]:
        yield field("Log", line(found["log"]))
        yield text("It goes on when this terminal closes. `carl heartbeat stop` ends it.", "dim")


VIEWS: dict[str, View] = {
    **{f"queue.{each}": _notes for each in ("add", "list", "cancel", "retry")},
    **{f"queue.{each}": _notes for each in ("approve", "reject", "answer")},
    "queue.show": _note,
    "queue.status": _counts,
    "queue.clear": _cleared,
    "heartbeat.run": _worked,
    **{f"heartbeat.{each}": _heartbeat for each in ("start", "stop", "status")},
}
