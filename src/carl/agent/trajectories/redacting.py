"""A trajectory without secrets, personal data or the user's home folder. JSON stays JSON."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from carl.agent.trajectories.trajectory import Trajectory
from carl.data.curation.redaction import redact
from carl.data.curation.schema import KINDS
from carl.data.rows import Row
from carl.llm.types import Message, ToolCall
from carl_core.redaction import MASK, mask_all, mask_by_name
from carl_core.secret_names import is_secret_name


def redacted(it: Trajectory) -> Trajectory:
    """All at once, so that a value which is known in one place goes from the others too."""
    parts = [it.history, *it.compactions.values(), it.messages]
    turns = [_as_turn(each) for part in parts for each in part]
    called = [[each.call.name, each.call.arguments] for each in it.decisions]
    rest = {"system": it.system, "project": it.project, "model": it.model, "calls": called}
    row, _ = redact(Row(0, [*map(_value, turns)], columns=_value(rest)), KINDS, {})
    clean = iter(row.messages)
    history, *compacted, messages = (_back(part, [*islice(clean, len(part))]) for part in parts)
    calls = zip(it.decisions, row.columns["calls"], strict=True)
    return replace(
        it,
        # A login is personal too.
        actor="person" if it.actor.startswith("person:") else it.actor,
        project=row.columns["project"],
        model=row.columns["model"],
        system=row.columns["system"],
        history=history,
        messages=messages,
        compactions=dict(zip(it.compactions, compacted, strict=True)),
        decisions=tuple(replace(d, call=ToolCall(d.call.id, *said)) for d, said in calls),
    )


def _as_turn(message: Message) -> dict[str, Any]:
    # A result is one line of JSON, which notes may follow.
    cut = message.text.find("\n\n") if message.role == "tool" else -1
    content, after = (message.text[:cut], message.text[cut:]) if cut > 0 else (message.text, "")
    calls = [[each.name, each.arguments] for each in message.calls]
    return {"role": message.role, "content": content, "after": after, "calls": calls}


def _back(messages: Sequence[Message], turns: Sequence[dict[str, Any]]) -> tuple[Message, ...]:
    return tuple(
        replace(
            message,
            text=turn["content"] + turn["after"],
            calls=tuple(
                replace(call, name=name, arguments=arguments)
                for call, (name, arguments) in zip(message.calls, turn["calls"], strict=True)
            ),
        )
        for message, turn in zip(messages, turns, strict=True)
    )


def _value(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _text(key): MASK if it and isinstance(it, str) and is_secret_name(key) else _value(it)
            for key, it in value.items()
        }
    if isinstance(value, list):
        return [*map(_value, value)]
    return _text(value) if isinstance(value, str) else mask_all(value)


def _text(text: str) -> str:
    if text.lstrip()[:1] in ("{", "["):
        try:
            parsed = json.loads(text)
            clean = _value(parsed)
        except (ValueError, RecursionError):
            return _plain(text)
        if json.dumps(clean) == json.dumps(parsed) and _plain(text) == text:
            return text
        return json.dumps(clean, ensure_ascii=False, separators=(",", ":"))
    return _plain(text)


def _plain(text: str) -> str:
    return _home(Path.home()).sub("~", mask_by_name(text)).encode(errors="replace").decode()


@lru_cache
def _home(home: Path) -> re.Pattern[str]:
    spellings = {re.escape(str(each)) for each in (home, home.resolve()) if each.name}
    # `\n` is how a line ends in JSON that was cut short, and so is read as plain text.
    return re.compile(rf"(?:(?<![\w.~-])|(?<=\\n))(?:{'|'.join(spellings) or '(?!)'})(?![\w-])")
