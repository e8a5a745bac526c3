"""A local model's raw reply, split into what it says and the calls that it makes."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from carl.llm.types import Tool, ToolCall

THINK, THOUGHT, CLOSER = "<think>", "</think>", "</tool_call>"
OPENERS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
_OPENER = re.compile("|".join(map(re.escape, OPENERS)))
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


def visible(raw: str, tools: Sequence[Tool]) -> str:
    """Of a reply that is still growing: as much as is sure to start its text."""
    said = _after_thinking(raw)
    if THINK.startswith(said) or (tools and said.startswith("{")):
        return ""
    if not tools:
        return said.rstrip().rstrip("\N{REPLACEMENT CHARACTER}")
    said = _OPENER.split(said)[0]
    starts = (it[:n] for it in OPENERS for n in range(1, len(it)))
    held = max((len(start) for start in starts if said.endswith(start)), default=0)
    return said[: len(said) - held].rstrip().rstrip("\N{REPLACEMENT CHARACTER}")


def parse(raw: str, tools: Sequence[Tool]) -> tuple[str, tuple[ToolCall, ...]]:
    said = _after_thinking(raw).rstrip()
    if not tools:
        return said, ()
    text, *parts = _OPENER.split(said)
    named = _NAME.search(said) if said.startswith("{") and not parts else None
    if named and any(tool.name == named[1] for tool in tools) and _ARGUMENTS.search(said):
        # Llama writes a call as bare JSON.
        text, parts = "", [said]
    calls: list[ToolCall] = []
    for part in parts:
        body, _, after = part.partition(CLOSER)
        calls += _calls(body.strip(), tools)
        text += after if after.strip() else ""
    return text.rstrip(), tuple(calls)


def _after_thinking(raw: str) -> str:
    said = raw.lstrip()
    return said.partition(THOUGHT)[2].lstrip() if said.startswith(THINK) else said


def _calls(body: str, tools: Sequence[Tool]) -> Iterator[ToolCall]:
    if tagged := re.match(r"<function=([^>]*)>", body):
        yield _tagged(tagged[1], body, tools)
        return
    if mistral := re.match(r"(?s)([\w-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", body):
        yield ToolCall("", mistral[1], mistral[2])
        return
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        value = None
    found = value if isinstance(value, list) and value else [value]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in found):
        # It goes up as it is, so that the model is told, and nothing runs.
        name, start = _NAME.search(body), _ARGUMENTS.search(body)
        rest = body[start.end() :] if start else ""
        broken = rest if rest and isinstance(_value(rest), str) else body
        yield ToolCall("", name[1] if name else "", broken)
        return
    for each in found:
        given = each.get("arguments", each.get("parameters", {}))
        yield ToolCall("", each["name"], given if isinstance(given, str) else json.dumps(given))


def _tagged(name: str, body: str, tools: Sequence[Tool]) -> ToolCall:
    """Qwen's form, in which only the schema tells the text `1` from the number."""
    if "</function>" not in body:
        return ToolCall("", name, body)
    wanted: Any = next((it.schema.get("properties", {}) for it in tools if it.name == name), {})
    arguments = {
        key: text if "string" in wanted.get(key, {}).get("type", "") else _value(text)
        for key, text in re.findall(r"(?s)<parameter=([^>]*)>\n?(.*?)\n?</parameter>", body)
    }
    return ToolCall("", name, json.dumps(arguments))


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text
