"""One turn of a chat, one task of a note, or a stretch of calls, and how it came out."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from carl.llm import images
from carl.llm.types import Message, Tool, ToolCall
from carl_core.errors import too_new
from carl_core.steps import Outcome

FORMAT = 1
MARK = "trajectory_format"
"""The key by which a line of a file is known for a whole trajectory."""
Source = Literal["chat", "note", "mcp"]


@dataclass(frozen=True)
class Decision:
    message: int | None
    """Which of the trajectory's `messages` made the call. None where no model of ours chose it."""
    call: ToolCall
    operation: str | None
    """None if the call couldn't be understood."""
    step: str | None
    """None for a call that never reached the gate, such as a form or a search for tools."""
    outcome: Outcome | Literal["not_run"]
    code: str | None = None


@dataclass(frozen=True)
class Trajectory:
    id: str
    source: Source
    project: str
    session: str
    actor: str
    time: float
    model: str | None = None
    system: str = ""
    """Empty, as `tools` is, where it wasn't kept."""
    tools: tuple[Tool, ...] = ()
    history: tuple[Message, ...] = ()
    """What the model was sent before `messages`."""
    messages: tuple[Message, ...] = ()
    """Its own, from the request on."""
    decisions: tuple[Decision, ...] = ()
    succeeded: bool | None = None
    """None if it wasn't the agent's doing either way."""
    failures: tuple[str, ...] = ()
    """Their kinds, as error codes. One that succeeded may have recovered from some."""
    compactions: Mapping[int, tuple[Message, ...]] = field(default_factory=dict)
    """By an index of `messages`: what stood for everything before it, from then on."""

    @property
    def request(self) -> str:
        return self.messages[0].text if self.messages else ""

    def sent_before(self, at: int) -> tuple[Message, ...]:
        """What the model had when it wrote `messages[at]`."""
        cut = max((each for each in self.compactions if each <= at), default=0)
        return (*self.compactions.get(cut, self.history), *self.messages[cut:at])

    def decisions_of(self, at: int) -> list[Decision]:
        return [each for each in self.decisions if each.message == at]

    def to_dict(self) -> dict[str, Any]:
        return {MARK: FORMAT, **vars(self)} | {
            "tools": [*map(asdict, self.tools)],
            "history": _stored(self.history),
            "messages": _stored(self.messages),
            "decisions": [*map(asdict, self.decisions)],
            "compactions": {str(at): _stored(kept) for at, kept in self.compactions.items()},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Trajectory":
        if stored[MARK] > FORMAT:
            raise too_new("A trajectory", stored[MARK], FORMAT)
        given = {key: stored[key] for key in cls.__dataclass_fields__ if key in stored}
        given |= {
            "time": float(stored["time"]),
            "tools": tuple(Tool(**each) for each in stored.get("tools", ())),
            "history": _read(stored.get("history", ())),
            "messages": _read(stored.get("messages", ())),
            "decisions": tuple(
                Decision(**each | {"call": ToolCall(**each["call"])})
                for each in stored.get("decisions", ())
            ),
            "failures": tuple(stored.get("failures", ())),
            "compactions": {int(at): _read(it) for at, it in stored.get("compactions", {}).items()},
        }
        found = cls(**given)
        if not all(isinstance(each, str) for each in (found.id, found.system, *found.failures)):
            raise TypeError("a field is not text")
        if any(it.message not in (None, *range(len(found.messages))) for it in found.decisions):
            raise ValueError("a decision names no message")
        return found


def _stored(messages: tuple[Message, ...]) -> list[dict[str, Any]]:
    # An image can't be redacted, so it never leaves its session.
    return [images.in_words(each, images.NOT_KEPT).to_dict() for each in messages]


def _read(stored: Any) -> tuple[Message, ...]:
    return tuple(map(Message.from_dict, stored))
