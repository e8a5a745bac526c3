"""What a model did with some prompts, as plain data. Importing this costs no torch."""

from dataclasses import dataclass
from typing import Any

from carl.engine.types import Tokens

Messages = list[dict[str, Any]]
Scores = list[dict[int, float]]
"""For each position of a reply, some tokens' log-probabilities."""

REPLY_TOKENS = 24
WATCHED_TOKENS = 5
"""At each position, this many of the trained model's likeliest tokens are compared."""


@dataclass
class Reference:
    """The trained model's greedy reply to one prompt."""

    messages: Messages
    """Without the run's system prompt, which an export must supply by itself."""
    prompt: Tokens
    reply: Tokens
    scores: Scores
    untrained: Scores | None = None
    """The same tokens' scores under the base model."""


@dataclass(frozen=True)
class Replay:
    """An export's side of a `Reference`."""

    prompt: Tokens
    reply: Tokens
    """At least as far as its first difference from the reference's."""
    scores: Scores


@dataclass(frozen=True)
class Reloaded:
    program: str
    replays: list[Replay]
    stop_ids: frozenset[int]


class Unloadable(Exception):
    """The export can't be loaded or run. The message says why."""
