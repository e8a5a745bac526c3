"""What happens in a turn goes into memory, where most of it soon fades."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from carl.agent.loop import Agent
from carl.agent.memory.noting import note
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError
from carl_core.files import to_json
from carl_core.redaction import excerpt

LONGEST = 600


@contextmanager
def noticing(context: Context, agent: Agent, prompt: str) -> Iterator[list[dict[str, Any]]]:
    """Yields the turn's tool calls, as they are made."""
    calls: list[dict[str, Any]] = []
    emit, record = context.emit, agent.session.record

    def keep(text: str, layer: int, scope: str = "session") -> None:
        try:
            note(excerpt(text, LONGEST), layer, scope, session=record.id, project=record.project)
        except (CarlError, OSError) as error:
            emit(
                Event("warning", f"This was not remembered: {error}", {"code": "carl.memory.lost"})
            )

    def notice(event: Event) -> None:
        emit(event)
        data = event.data
        if event.kind == "compaction":
            keep(data["summary"], 3)
        if event.kind != "tool_result":
            return
        calls.append({key: data[key] for key in ("name", "arguments", "outcome", "error")})
        called = f"{data['name']} {to_json(data['arguments'])}"
        if data["error"]:
            keep(f"{called} failed: {data['error']['message']}", 1)
        elif data["name"] in ("train", "demo", "run.wait") and data["result"].get("gate"):
            keep(_outcome(data["result"]), 3, "agent")
        elif not data["name"].startswith("memory."):
            keep(f"Called {called}", 0)

    keep(f"The person said: {prompt}", 2)
    context.emit = notice
    try:
        yield calls
    finally:
        context.emit = emit


def _outcome(run: dict[str, Any]) -> str:
    gate = run["gate"]
    numbers = {key: gate[key] for key in ("baseline", "candidate", "gain", "low", "high")}
    shown = ", ".join(f"{key} {value:.3g}" for key, value in numbers.items() if value is not None)
    what = f"Run {run['run_id']} ({run['name']}) trained {run['model']} with {run['method']}"
    return f"{what}: {gate['verdict']} by {gate['scorer']} on {gate['n']} rows; {shown}."
