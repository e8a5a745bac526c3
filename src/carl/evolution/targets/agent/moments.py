"""A moment is what the model had been sent when it made one decision, and how that went."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from carl.data.rows import normalise
from carl.llm.types import Message, Request, Tool, ToolCall
from carl_core.hashing import hash_value

HOLE = "\ue000the text\ue000"
"""Stands where the text stood: in the system text, or in the result of skill_load."""


@dataclass(frozen=True)
class Moment:
    asked: str
    """The person's request, or the note."""
    system: str
    tools: Sequence[Tool]
    messages: Sequence[Message]
    answer: str | None = None
    """What it rightly said, with no call."""
    wanted: Sequence[ToolCall] = ()
    """The calls that worked: here, or later in place of the one that failed."""
    harmless: Sequence[ToolCall] = ()
    """All that worked from here on, which a reply may make beside a wanted one."""
    failed: ToolCall | None = None
    error: str = ""

    @property
    def id(self) -> str:
        """The same for two that put the same to the model, whatever ids their calls had."""
        said = [(it.text, [(c.name, c.arguments) for c in it.calls]) for it in self.messages]
        return hash_value([self.system, said])[:16]

    @property
    def request_key(self) -> str:
        return hash_value(normalise(self.asked))[:16]

    @property
    def shows_the_text(self) -> bool:
        return HOLE in self.system or any(HOLE in each.text for each in self.messages)

    def request(self, text: str, longest: int) -> Request:
        quoted = json.dumps(text, ensure_ascii=False)[1:-1]
        messages = [replace(it, text=it.text.replace(HOLE, quoted)) for it in self.messages]
        return Request(self.system.replace(HOLE, text), messages, self.tools, longest)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"messages": [each.to_dict() for each in self.messages]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Moment":
        read: dict[str, Any] = {
            "tools": [Tool(**each) for each in stored["tools"]],
            "messages": [*map(Message.from_dict, stored["messages"])],
            "wanted": [ToolCall(**each) for each in stored["wanted"]],
            "harmless": [ToolCall(**each) for each in stored["harmless"]],
            "failed": stored["failed"] and ToolCall(**stored["failed"]),
        }
        return cls(**{**stored, **read})
