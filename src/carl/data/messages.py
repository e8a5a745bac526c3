"""Conversations in any dialect, as the messages that transformers' chat templates expect.

A message that is already in that form is left exactly as it is, since row ids are made from it.
"""

from typing import Any

from carl.data.marks import NOT_TEXT, has_media, is_masked
from carl.data.rows import BadRow, Message
from carl.data.values import as_text, unpacked

ROLES = ("system", "user", "assistant", "tool")
ROLE_NAMES = {role: role for role in ROLES} | {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_BAD_CALL = "a tool call that isn't a name with JSON arguments"


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def to_turns(value: Any) -> list[Message]:
    value = unpacked(value)
    if isinstance(value, str) and value.strip():
        raise BadRow("a messages or tools column that isn't JSON")
    if not isinstance(value, list) or not value:
        raise BadRow("no messages")
    turns: list[Message] = []
    for written in value:
        role = _role(written)
        if role != "call":
            turns += _turn(written, role)
            continue
        # ShareGPT gives calls a turn of their own. Templates want them on the assistant's.
        calls = _calls(_content_of(written))
        if not turns or turns[-1]["role"] != "assistant":
            turns.append(said("assistant", ""))
        turns[-1]["tool_calls"] = [*(turns[-1].get("tool_calls") or []), *calls]
        if is_masked(written):
            turns[-1]["weight"] = 0
    return turns


def to_tools(value: Any) -> list[Any] | None:
    value = unpacked(value)
    if not value or (isinstance(value, str) and value.strip() in ("", "null")):
        return None
    if isinstance(value, str):
        raise BadRow("a messages or tools column that isn't JSON")
    return [_tool(unpacked(each)) for each in (value if isinstance(value, list) else [value])]


def _tool(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise BadRow("a tool that isn't a JSON schema")
    if "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
    renamed.pop("type", None)
    return {"type": "function", "function": renamed}


def _role(turn: Any) -> str:
    name = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(name, str) or not (role := ROLE_NAMES.get(name.strip().lower())):
        raise BadRow(f"a message whose role is not one of {', '.join(ROLES)}")
    return role


def _content_of(turn: dict[str, Any]) -> Any:
    return next((turn[key] for key in _CONTENT_KEYS if turn.get(key) is not None), None)


def _turn(written: dict[str, Any], role: str) -> list[Message]:
    if len(written) == 2 and isinstance(plain := written.get("content"), str):
        return [said(role, as_text(plain) or "")]
    if has_media(written):
        raise BadRow(NOT_TEXT)
    turn = dict(written)
    if "role" not in written or "content" not in written:
        spent = ("from", *_CONTENT_KEYS)
        others = {k: v for k, v in written.items() if k not in spent and v is not None}
        turn = said(role, "") | others
    turn["role"] = role
    if turn.get("function_call"):
        turn["tool_calls"] = turn.pop("function_call")
    if turn.get("tool_calls"):
        turn["tool_calls"] = _calls(turn["tool_calls"])
    if role == "assistant" and turn.get("weight") != 0 and is_masked(written):
        turn["weight"] = 0

    if role in ("user", "assistant") and written.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)):
        raise BadRow("a message with no content")
    content = _content_of(written)
    if isinstance(content, dict) and _is_part(content):
        content = [content]
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        return _with_parts(turn, content)
    return [turn | {"content": as_text(content) or ""}]


def _is_part(value: Any) -> bool:
    """A typed piece of content, and not an object that happens to be the content."""
    if not isinstance(value, dict):
        return False
    if value.get("type") in _TEXT_PARTS and isinstance(value.get("text"), str):
        return value.keys() <= {"type", "text", "cache_control", "annotations"}
    return value.get("type") in ("image", "image_url", "input_image", "input_audio", "video_url")


def _with_parts(turn: Message, parts: list[Any]) -> list[Message]:
    """Anthropic's format puts calls and their results among the parts."""
    texts, results = [], []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict) or has_media(part):
            raise BadRow(NOT_TEXT)
        kind = part.get("type")
        if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "tool_use":
            turn["tool_calls"] = [*(turn.get("tool_calls") or []), _call(part)]
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content")}
            results += _turn(result | {"tool_call_id": part.get("tool_use_id")}, "tool")
        elif kind == "thinking" and isinstance(part.get("thinking"), str):
            turn["reasoning_content"] = f"{turn.get('reasoning_content') or ''}{part['thinking']}"
        else:
            raise BadRow(NOT_TEXT)
    text = "".join(texts)
    return results if results and not text else [*results, turn | {"content": text}]


def _calls(value: Any) -> list[dict[str, Any]]:
    value = unpacked(value)
    return [_call(unpacked(each)) for each in (value if isinstance(value, list) else [value])]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(_BAD_CALL)
    given = (
        function[key] for key in ("arguments", "parameters", "input", "args") if key in function
    )
    # OpenAI's arguments are a string of JSON, which a template would quote a second time.
    arguments = unpacked(next(given, None) or {})
    if not isinstance(arguments, dict):
        raise BadRow(_BAD_CALL)
    if function is not call:
        return {**call, "function": {**function, "arguments": arguments}}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
