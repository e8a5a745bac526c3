"""A conversation, in a form that belongs to no provider."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any, Literal, Protocol, get_args

CONTEXT_OVERFLOW = "carl.llm.context_overflow"
"""The code of the error for a request that doesn't fit the model's window."""
COMPUTER = "computer"
"""A tool of this name goes to Claude as its own toolset, whose calls are `computer__ACTION`."""
MEMBER = f"{COMPUTER}__"
Role = Literal["user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them, so they may be empty, cut off or not JSON at all."""


@dataclass(frozen=True)
class Image:
    sha256: str
    media_type: str
    width: int
    height: int
    base64: str = field(default="", repr=False, compare=False)
    """Only in a request. It is never stored."""

    def __post_init__(self) -> None:
        named = self.sha256.isalnum() and self.media_type.removeprefix("image/").isalpha()
        if not (named and self.width > 0 and self.height > 0):
            raise ValueError("not an image")

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "base64"}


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
    images: tuple[Image, ...] = ()
    """Of a tool's result."""

    def to_dict(self) -> dict[str, Any]:
        whole = asdict(self) | {"images": [each.to_dict() for each in self.images]}
        return {key: value for key, value in whole.items() if value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Message":
        calls = tuple(ToolCall(**each) for each in stored.get("calls", ()))
        images = tuple(Image(**each) for each in stored.get("images", ()))
        message = cls(**{**stored, "calls": calls, "images": images})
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
