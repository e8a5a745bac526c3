"""What the meter needs of a provider."""

from dataclasses import dataclass, field
from decimal import Decimal
from threading import Event
from typing import Protocol

from carl.llm.prices import Price
from carl.llm.types import OnText, Reply, Request, Usage
from carl_core.errors import CarlError, Interrupted


class NoTools(CarlError):
    """The server refused a request for having tools."""


class NoImages(CarlError):
    """The server refused a request for the images in it."""


class Adapted(CarlError):
    """The server refused something that the backend will leave out from now on."""


@dataclass
class Facts:
    provider: str
    model: str
    window: int
    price: Price | None
    longest_reply: int | None = None
    calls_tools: bool | None = None
    """None if nobody has said."""
    why_not: str = "its chat template leaves them out"
    sees: bool = True
    """Until the server says that it doesn't."""


@dataclass
class Call:
    """One attempt as it goes, so that one which is cut short can still be charged for."""

    capped: bool = False
    say: OnText = lambda piece: None
    abandoned: Event = field(default_factory=Event)
    billable: bool = False
    """The request went out, and wasn't refused."""
    finished: bool = False
    """The whole reply came."""
    shows_tools: bool = False
    """The server is known to show the model its tools, so they are in an honest count."""
    usage: Usage | None = None
    """What the provider has reported so far."""
    usage_is_final: bool = False
    dollars: Decimal | None = None
    """If the provider says what it charged."""
    written: int = 0
    """Bytes of text, thinking and arguments."""

    def wrote(self, piece: str) -> str:
        self.written += len(piece.encode(errors="replace"))
        return piece

    def poll(self) -> None:
        if self.abandoned.is_set():
            raise Interrupted


class Backend(Protocol):
    facts: Facts

    def hang_up(self) -> None:
        """From another thread, so that the provider stops writing."""

    def answer(self, request: Request, call: Call) -> Reply:
        """It blocks, in a thread of its own. The request has been through `history.tidied`."""
