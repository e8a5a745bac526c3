"""Tool calls, understood and compared without being run."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from carl.agent.catalogue import CALL, tool_name
from carl.agent.toolbox import parse_arguments, unwrapped
from carl.llm.types import Tool, ToolCall
from carl.runtime import index
from carl.runtime.arguments import chosen, complete
from carl_core.errors import nearest
from carl_core.steps import SchemaError

PROSE_WORDS = 5
"""Text of so many words can be put in other ways. Shorter text is a name, and must be the same."""
LEAST_OVERLAP = 0.3
_OPERATIONS = {tool_name(name): name for name in index.OPERATIONS}
_TYPES = {"string": str, "boolean": bool, "array": list, "object": dict}


@dataclass(frozen=True)
class Call:
    name: str
    """An operation, or a tool that is none, such as a worker's form."""
    arguments: dict[str, Any]
    """Those that matter: no defaults, and of a form only its choices."""


def understood(call: ToolCall, tools: Sequence[Tool]) -> Call:
    """Raises the `SchemaError` that the agent would have met."""
    name, given = _named(call, tools)
    if name in index.OPERATIONS:
        operation = index.load(name)
        whole = complete(name, operation, given)
        return Call(name, {key: whole[key] for key in chosen(operation, whole)})
    schema = next(each.schema for each in tools if each.name == name)
    return Call(name, _choices(name, given, schema))


def attempted(call: ToolCall, tools: Sequence[Tool]) -> Call:
    """What a call was meant to be, as far as that can be told, valid or not."""
    given: dict[str, Any] = {}
    # Each way of reading it asks less of it than the one before.
    with suppress(SchemaError):
        return understood(call, tools)
    with suppress(SchemaError):
        return Call(*_named(call, tools))
    with suppress(SchemaError):
        given = parse_arguments(call.arguments, cut_off=False)
    near = nearest(call.name, [each.name for each in tools if each.name != CALL.name])
    return Call(_OPERATIONS.get(near, near) if near else "", given)


def _named(call: ToolCall, tools: Sequence[Tool]) -> tuple[str, dict[str, Any]]:
    name, given = call.name, parse_arguments(call.arguments, cut_off=False)
    if name == CALL.name:
        name, given = unwrapped(given)
    name = _OPERATIONS.get(name, name)
    if name not in index.OPERATIONS and all(each.name != name for each in tools):
        raise SchemaError("carl.tool.unknown", f"There is no tool '{name}'.")
    return name, given


def _choices(name: str, value: Any, schema: dict[str, Any]) -> Any:
    """Of a form, its flags and enums. The rest is prose, which no two replies share."""
    if not isinstance(value, _TYPES.get(str(schema.get("type")), object)):
        raise SchemaError("carl.tool.bad_arguments", f"{name} has a value of the wrong type.")
    if isinstance(value, list):
        return [it for each in value if (it := _choices(name, each, schema.get("items", {})))]
    if not isinstance(value, dict):
        return value if isinstance(value, bool) or "enum" in schema else None
    given = {key: each for key, each in value.items() if each not in (None, "")}
    if lacking := [key for key in schema.get("required", ()) if key not in given]:
        raise SchemaError("carl.tool.bad_arguments", f"{name} needs '{lacking[0]}'.")
    known = schema.get("properties", {})
    found = {key: _choices(name, given[key], known[key]) for key in given if key in known}
    # To put a question to the person is a choice too, and the easy way out of any task.
    found |= {key: True for key in ("question", "impossible") if key in found}
    return {key: each for key, each in found.items() if each not in (None, [])}


def equivalent(one: Call, other: Call) -> bool:
    return one.name == other.name and alike(one.arguments, other.arguments)


def alike(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(alike, one, other))
    if not (isinstance(one, str) and isinstance(other, str)):
        return bool(one == other)
    if min(len(one.split()), len(other.split())) >= PROSE_WORDS:
        return overlap(one, other) >= LEAST_OVERLAP
    return posixpath.normpath(one.strip()) == posixpath.normpath(other.strip())


def overlap(one: str, other: str) -> float:
    """Dice's coefficient of their words."""
    ours, theirs = ({*re.findall(r"\w+", each.casefold())} for each in (one, other))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 0


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
    elif isinstance(value, str) and value.strip():
        yield value.strip()
