"""A text, the examples that it is scored on, and how."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Kind = Literal["task", "agent"]


@dataclass(frozen=True)
class Example:
    id: str
    asked: str
    """The part of the input that is this example's own. A prompt may not quote it."""
    answer: str | None = None


@dataclass(frozen=True)
class Outcome:
    """Of one text on one example. It is stored as JSON."""

    score: float | None
    """None if it couldn't be scored, which counts as the worst."""
    reply: str
    feedback: str
    """For the proposer: what was wanted, or what went wrong."""
    tokens: int
    """In and out."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What else the target needs for its verdict."""


@dataclass(frozen=True)
class Examples:
    train: Sequence[Example]
    """The proposer sees these, a few at a time."""
    dev: Sequence[Example]
    """These rank the candidates."""
    test: Sequence[Example]
    """Only the current text and the winner are scored on these."""
    retain: Sequence[Example] = ()
    """Likewise; and on these the winner need only be no worse."""

    @property
    def held_out(self) -> list[Example]:
        return [*self.test, *self.retain]


class Target(Protocol):
    kind: Kind
    key: str
    """Names it within its project: `config:carl.yaml`, `tool_use` or `skill:code`."""
    about: str
    """For the proposer: what the text is for, and who reads it."""
    current: str
    examples: Examples
    higher_is_better: bool
    tops_at_one: bool
    """Whether 1 is known to be the best score. A scorer of the user's may go from 1 to 5."""
    chunk: int
    """How many examples are scored between two saves."""

    @property
    def cautions(self) -> Sequence[tuple[str, str]]:
        """Codes and messages. `judge` may add to them."""

    def describe(self) -> dict[str, Any]:
        """For the record: the model, the scorer and the data. A resume must find the same."""

    def objection(self, text: str) -> str | None:
        """Why this can't be the text, whatever it would score."""

    def score(self, text: str, examples: Sequence[Example]) -> list[Outcome]:
        """A fault that is not the text's, such as a provider's, is raised."""

    def judge(self, before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
        """On those held out: `paired.describe`, with `passed` and `reasons`."""

    def close(self) -> None: ...
