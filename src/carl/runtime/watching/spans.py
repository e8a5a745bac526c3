"""A step as an OpenTelemetry span, in the `gen_ai.*` conventions."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from carl_core import __version__
from carl_core.files import to_json
from carl_core.steps import Step

SCOPE = InstrumentationScope("carl", __version__)
USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_input_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_creation_input_tokens": "gen_ai.usage.cache_creation.input_tokens",
}
"""The keys of a step's `details["usage"]`."""


def resource() -> Resource:
    named = "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    if named or os.environ.get("OTEL_SERVICE_NAME"):
        return Resource.create()
    return Resource.create({"service.name": "carl", "service.version": __version__})


def span(step: Step, origin: Resource, *, content: bool) -> ReadableSpan:
    # A step that names a provider is a call to a chat model. Every other is a tool's.
    is_chat = "provider" in step.details
    attributes = _common(step) | (_chat(step) if is_chat else _tool(step))
    status = Status()
    if step.outcome != "ok":
        error = step.error or {}
        attributes["error.type"] = error.get("code") or step.outcome
        # A message can quote a path or a row, so it is content too.
        status = Status(StatusCode.ERROR, _valid(error.get("message")) if content else None)
    if content:
        keys = ("carl.input", "carl.output")
        keys = keys if is_chat else ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
        given = zip(keys, (step.input, step.output), strict=True)
        attributes |= {key: to_json(value) for key, value in given if value is not None}
    name = f"chat {step.details.get('model', '')}" if is_chat else f"execute_tool {step.action}"
    start = round(step.time * 1e6) * 1000
    return ReadableSpan(
        _valid(name.strip()),
        _context(step.chain, step.id),
        _context(step.chain, step.parent) if step.parent else None,
        origin,
        {key: _valid(value) for key, value in attributes.items() if value is not None},
        kind=SpanKind.CLIENT if is_chat else SpanKind.INTERNAL,
        status=status,
        start_time=start,
        end_time=start + round(step.duration * 1e9),
        instrumentation_scope=SCOPE,
    )


def _context(chain: str, step: str) -> SpanContext:
    """Derived, so that processes which never talk agree on them. A step's id is its span's."""
    span_id = step if re.fullmatch("[0-9a-f]{16}", step) else _digest(step)[:16]
    sampled = TraceFlags(TraceFlags.SAMPLED)
    return SpanContext(int(_digest(chain)[:32], 16), int(span_id, 16), False, sampled)


def _digest(text: str) -> str:
    return hashlib.sha256(_valid(text).encode()).hexdigest()


def _common(step: Step) -> dict[str, Any]:
    kind, _, name = step.actor.partition(":")
    usage = step.details.get("usage")
    counts = usage if isinstance(usage, Mapping) else {}
    return {
        "gen_ai.conversation.id": step.chain,
        "gen_ai.agent.name": name if kind == "agent" else None,
        "gen_ai.request.model": step.details.get("model"),
        **{USAGE[key]: n for key, n in counts.items() if key in USAGE and isinstance(n, int)},
        "carl.actor": step.actor,
        "carl.outcome": step.outcome,
        "carl.effects": step.details.get("effects") or None,
        "carl.coherence.phi": step.coherence and step.coherence.phi,
        "carl.coherence.kuramoto_r": step.coherence and step.coherence.kuramoto_r,
    }


def _tool(step: Step) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": step.action,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": step.details.get("tool_call_id", step.id),
    }


def _chat(step: Step) -> dict[str, Any]:
    return {"gen_ai.operation.name": "chat", "gen_ai.provider.name": step.details["provider"]}


def _valid(value: Any) -> Any:
    """One lone surrogate would make protobuf refuse the whole batch."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
