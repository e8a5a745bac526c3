"""`carl ask`, `status` and `session`."""

from collections.abc import Iterable
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import moment
from carl_core.redaction import excerpt


def dollars(amount: str | None) -> str:
    return "price unknown" if amount is None else f"${float(amount):.4f}"


def _answer(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield text(result["answer"])


def _status(found: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Project" if found["is_project"] else "Folder", line(found["folder"]))
    yield field("Trust", found["trust"])
    chat = f"{found['provider']}, {found['model'] or 'the model that it serves'}"
    yield field("Chat", chat if found["provider"] else "no provider; `carl init` sets one up")
    last = found["last_run"]
    yield field("Runs", str(found["runs"]), f"; the last is {last['run_id']}" if last else "")
    for run in found["live_runs"]:
        yield field("Running", f"{run['run_id']}, at step {run['step']} of {run['total_steps']}")


def _sessions(found: list[dict[str, Any]], arguments: Arguments) -> Parts:
    rows = [
        (
            it["id"][:8],
            moment(it["updated"]),
            it["intent"],
            it["turns"],
            dollars(it["cost_usd"]),
            *([it["project"]] if arguments.get("everywhere") else []),
            it["title"],
        )
        for it in found
    ]
    headings = ["id", "used", "kind", "turns", "cost", "project", "first input"]
    headings = [each for each in headings if each != "project" or arguments.get("everywhere")]
    yield from columns(headings, rows) if rows else [text("No sessions here. `carl` starts one.")]


def costs(cost: dict[str, Any]) -> Parts:
    counts = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    rows = (
        (kind, it["calls"], *map(it.get, counts), it["output_tokens"], dollars(it["cost_usd"]))
        for kind, it in {**cost["by_kind"], "all": cost}.items()
    )
    headings = ("for", "calls", "input", "to cache", "from cache", "output", "cost")
    yield from columns(headings, rows)
    if cost["estimated"]:
        yield text("Some calls had no usable count from the provider, and are estimated.", "dim")


def transcript(messages: Iterable[dict[str, Any]]) -> Parts:
    for message in messages:
        if message["role"] == "tool":
            style = "red" if message["is_error"] else "dim"
            yield field("", line(excerpt(message["text"], 160), style))
            continue
        for at, row in enumerate(message["text"].splitlines()):
            yield field("" if at else "You" if message["role"] == "user" else "CARL", row)
        for call in message["calls"]:
            yield field("Tool", line(f"{call['name']} {excerpt(call['arguments'], 160)}", "cyan"))


def _session(found: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Session", text(found["id"], "bold"), f", {found['intent']}")
    yield field("Project", line(found["project"]))
    yield field("Model", line(f"{found['provider']}, {found['model']}"))
    yield from (text(""), *transcript(found["messages"]), text(""), *costs(found["cost"]))


def _compacted(result: dict[str, Any], arguments: Arguments) -> Parts:
    now = f"The session takes about {result['tokens_after']} tokens"
    yield text(f"{now}." if result["compacted"] else f"{now}, and is too short to compact.")


def _deleted(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield text(f"Deleted session {result['id'][:8]}. Its steps stay in the trace and the ledger.")


VIEWS: dict[str, View] = {
    "ask": _answer,
    "status": _status,
    "session.list": _sessions,
    "session.show": _session,
    "session.resume": _session,
    "session.compact": _compacted,
    "session.delete": _deleted,
}
