"""A conversation, in a form that belongs to no provider."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any, Literal, Protocol, get_args

CONTEXT_OVERFLOW = "carl.llm.context_overflow"
"""The code of the error for a request that doesn't fit the model's window."""
Role = Literal["user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them, so they may be empty, cut off or not JSON at all."""


@dataclass(frozen=True)
class Message:
    """Two in a row may have one role. Each call is followed by its `tool` message, in order."""

    role: Role
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    native: dict[str, Any] | None = None
    """JSON that the provider which wrote the message needs back, such as signed thinking."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Message":
        calls = tuple(ToolCall(**each) for each in stored.get("calls", ()))
        message = cls(**{**stored, "calls": calls})
        texts = [message.text, *(text for call in calls for text in asdict(call).values())]
        texts += [message.call_id] * (message.role == "tool")
        if message.role not in get_args(Role) or not all(isinstance(it, str) for it in texts):
            raise ValueError("not a message")
        return message


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class Request:
    system: str
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    max_tokens: int = 4096


@dataclass(frozen=True)
class Usage:
    """No token is in two of these."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


@dataclass(frozen=True)
class Reply:
    message: Message
    stop: Literal["end", "tools", "length", "refusal", "pause"]
    usage: Usage


@dataclass(frozen=True)
class Charge:
    """One call, finished or not."""

    kind: str
    """What it was for: `turn`, `summary`, `lessons`, `hypothesis`, `proposal` and so on."""
    model: str
    usage: Usage
    dollars: Decimal | None
    """None if the model's price isn't known."""
    estimated: bool = False
    """The provider gave no final count, or one that can't be true."""


OnText = Callable[[str], None]


class Model(Protocol):
    """A provider behind its meter: all that the rest of CARL sees of one."""

    @property
    def provider(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def window(self) -> int:
        """In tokens, input and output together."""

    @property
    def is_priced(self) -> bool:
        """If it isn't, no cap can be kept."""

    def complete(self, request: Request, kind: str, on_text: OnText | None = None) -> Reply: ...
