"""Which column is what, and how a record becomes a row."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from carl.data.readers import Record
from carl.data.rows import BadRow, Message, Row
from carl_core.errors import InputError, nearest

# For each part of a row, the column names that are taken for it, best first.
PARTS = {
    "messages": ("messages",),
    "prompt": ("prompt", "question", "instruction", "problem", "query", "input"),
    "input": ("input", "context"),
    "completion": ("completion", "response", "output", "reply", "solution"),
    "answer": ("answer",),
    "system": ("system",),
    "tools": ("tools",),
    "text": ("text",),
}
ROLES = ("system", "user", "assistant", "tool")
FINAL_ANSWER_MARK = "####"


def _key(name: str) -> str:
    return name.strip().casefold()


def parse_columns(flag: str | None) -> dict[str, str | None]:
    """`--columns prompt=a,answer=b`. An empty column says that the file has no such part."""
    pairs = [pair.partition("=") for pair in flag.split(",")] if flag is not None else []
    if not all(equals for _, equals, _ in pairs):
        raise InputError(
            "carl.usage.invalid",
            f"--columns {flag} is not a list of PART=COLUMN.",
            "Try --columns prompt=message,answer=queue.",
        )
    return {part.strip(): column or None for part, _, column in pairs}


def match_columns(
    names: Collection[str], given: Mapping[str, str | None], file: str
) -> dict[str, str]:
    """Map parts to the file's columns: those that the user named, then those with a usual name."""
    free = {_key(name): name for name in names}
    columns = {}
    for part, name in given.items():
        if name is None:
            continue
        if _key(name) not in free:
            close = nearest(name, names)
            raise InputError(
                "carl.data.columns",
                f"{file} has no column '{name}'. It has: {', '.join(names)}.",
                f"Did you mean '{close}'?" if close else f"Correct data.columns.{part}.",
            )
        columns[part] = free[_key(name)]
    free = {key: name for key, name in free.items() if name not in columns.values()}
    for part, usual in PARTS.items():
        # Naming the answer's column is not a request to train on another that looks like a reply.
        settled = part in given or (part == "completion" and given.get("answer"))
        if not settled and (found := next((key for key in usual if key in free), None)):
            columns[part] = free.pop(found)
    if given.get("prompt") or given.get("text"):
        columns.pop("messages", None)
    if given.get("text"):
        columns.pop("prompt", None)
    # A `text` column beside labels is more likely a prompt than a document, so that isn't guessed.
    documents = given.get("text") or ("text" in columns and len(names) == 1)
    if not (documents or columns.keys() & {"messages", "prompt"}):
        first, second, *_ = [*names, "COLUMN", "COLUMN"]
        raise InputError(
            "carl.data.columns",
            f"Can't tell which column of {file} is the prompt. It has: {', '.join(names)}.",
            f"The header must be the first line. Name the columns, such as --columns "
            f"prompt={first},answer={second}, or text=COLUMN for plain documents.",
        )
    if documents:
        return {"text": columns["text"]}
    idle = ("text", "prompt", "input") if "messages" in columns else ("text",)
    return {part: name for part, name in columns.items() if part not in idle}


def to_row(record: Record, columns: Mapping[str, str]) -> Row:
    parts = {part: record.value.get(name) for part, name in columns.items()}
    if "text" in columns:
        if not (text := _text(parts["text"])):
            raise BadRow("no text")
        return Row(record.line, text=text)
    if record.value.get("label") is False and "completion" in columns:
        raise BadRow("marked as a bad example")
    if record.value.get("images") or record.value.get("image"):
        raise BadRow("content that isn't text")

    asked = _decoded(parts["messages"]) if "messages" in columns else parts["prompt"]
    conversational = isinstance(asked, list) or "messages" in columns
    messages = _turns(asked) if conversational else _question(asked, parts.get("input"))
    if "messages" not in columns and messages[-1]["role"] != "assistant":
        # Replies inside a prompt are examples for the model to read, not to learn.
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
    if (system := _text(parts.get("system"))) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})

    answer = _text(parts.get("answer"))
    if messages[-1]["role"] != "assistant":
        messages += _reply(parts.get("completion")) or _reply(answer)
    elif "messages" not in columns and parts.get("completion"):
        raise BadRow("a prompt that already ends with a reply")
    if not any(turn["role"] == "user" for turn in messages):
        raise BadRow("no prompt")
    last = messages[-1]
    if last["role"] == "assistant" and not (last["content"].strip() or last.get("tool_calls")):
        raise BadRow("an empty reply")

    shaping = {columns.get("messages"), columns.get("prompt")}
    return Row(
        record.line,
        messages,
        answer=_final_answer(answer or (last["content"] if last["role"] == "assistant" else ""))
        or answer,
        tools=_decoded(parts.get("tools")) or None,
        columns={name: value for name, value in record.value.items() if name not in shaping},
        conversational=conversational,
    )


def _final_answer(solution: str) -> str | None:
    """GSM8K ends a worked solution with `#### 18`. A Markdown heading is not that."""
    _, mark, end = solution.rstrip().rpartition(FINAL_ANSWER_MARK)
    return end.strip() if mark and len(end.split()) == 1 and any(map(str.isdigit, end)) else None


def _text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    return str(value).replace("\r\n", "\n") if str(value).strip() else None


def _decoded(value: Any) -> Any:
    """Tables, and some JSON exports, hold a list as a string of JSON."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRow("a messages or tools column that isn't JSON") from error


def _question(prompt: Any, extra: Any) -> list[Message]:
    if not (text := _text(prompt)):
        raise BadRow("no prompt")
    return [{"role": "user", "content": "\n\n".join(filter(None, [text, _text(extra)]))}]


def _reply(value: Any) -> list[Message]:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return _turns(value)
    return [{"role": "assistant", "content": text}] if (text := _text(value)) else []


def _turns(value: Any) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise BadRow("no messages")
    if not all(isinstance(turn, dict) and turn.get("role") in ROLES for turn in value):
        raise BadRow(f"a message whose role is not one of {', '.join(ROLES)}")
    return [{**turn, "content": _content(turn.get("content"))} for turn in value]


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _text(value) or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise BadRow("content that isn't text")
    return "".join(part["text"] for part in value)
