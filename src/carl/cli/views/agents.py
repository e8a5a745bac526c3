"""`carl agent`: tasks for other agents, and their cards."""

from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word

Result = dict[str, Any]
_NEXT = {
    "input_required": "Answer by sending again, with --task and your text.",
    "auth_required": "Once its owner has let it go on, --task follows it.",
    "submitted": "It goes on. --task follows it, and with --cancel stops it.",
    "working": "It goes on. --task follows it, and with --cancel stops it.",
}


def _served(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Stopped serving {result['url']}.")


def _quoted(said: str) -> Parts:
    """So that a stranger's line can't pass for one of ours."""
    yield from (Text.assemble(("│ ", "dim"), text(each)) for each in said.splitlines())


def _sent(result: Result, arguments: Arguments) -> Parts:
    yield field("Agent", line(result["agent"], "bold"), "  ", line(result["url"]))
    if result["task"]:
        yield field("Task", line(result["task"]))
    late = ", when --timeout ran out" * result["timed_out"]
    yield field("State", word(result["state"]), late)
    yield from _quoted(result["message"])
    yield from _quoted(result["text"])
    if result["data"] and not result["text"]:
        yield from (field("Data", line(each)) for each in result["data"])
    for file in result["files"]:
        yield field("File", line(file["name"] or file["url"] or "unnamed"), " (not fetched)")
    if result["whole"]:
        yield field("Cut", f"`carl handle read {result['whole']}` has the whole reply.")
    if result["state"] in _NEXT:
        yield field("Next", _NEXT[result["state"]])


def _registered(result: Result, arguments: Arguments) -> Parts:
    known = ", which was known already" * (not result["new"])
    yield field("Card", line(result["name"], "bold"), f"  {result['hash'][:12]}{known}")
    yield field("At", line(result["url"]))
    yield from _published(result["sync"], arguments) if result["sync"] else ()


def _published(result: Result, arguments: Arguments) -> Parts:
    for each in result["published"]:
        how = "now has" if each["new"] else "already had"
        yield field("Camp", line(f"{result['org']} {how} {each['name']}  {each['hash'][:12]}"))
    if result["pending"]:
        yield field("Not sent", ", ".join(each[:12] for each in result["pending"]))
    if not (reading := result["coherence"]):
        yield text("No card is waiting to be sent. `carl agent publish NAME` sends one.")
    elif reading["has_data"]:
        what = "R" if reading["source"] == "steps" else "success rate"
        said = f"{what} {reading['kuramoto_r']:.2f} over {reading['samples']} steps"
        yield field("Coherence", said, ", and constant" * reading["constant"])
    else:
        yield field("Coherence", "no data")


def _cards(found: list[Result], arguments: Arguments) -> Parts:
    def row(it: Result) -> tuple[str, ...]:
        here = "current" if it["current"] else "earlier" if it["local"] else ""
        camp = f"by {it['member']}" if it["member"] else it["camp"] or ""
        return it["hash"][:12], it["name"], it["version"], here, camp, it["url"]

    if not found:
        yield text("No cards. `carl agent register` keeps one.")
        return
    yield from columns(("hash", "name", "version", "here", "camp", "url"), map(row, found))


def _removed(result: Result, arguments: Arguments) -> Parts:
    hashes = ", ".join(each[:12] for each in result["removed"])
    yield line(f"Removed {hashes} from {result['org'] or 'this machine'}.")
    for each in result["still_published"]:
        yield field("Camp", f"It was published too: `carl agent remove camp:{each[:12]}`.")


def _answered(note: Result, arguments: Arguments) -> Parts:
    yield line(f"Task {note['id']} goes on.")


VIEWS: dict[str, View] = {
    "queue.reply": _answered,
    "agent.serve": _served,
    "agent.send": _sent,
    "agent.register": _registered,
    "agent.publish": _published,
    "agent.list": _cards,
    "agent.remove": _removed,
}
