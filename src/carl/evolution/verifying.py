"""What a proposed text must pass before it is scored. Each fault is worded for the proposer."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from carl.evolution.book import Book
from carl.evolution.pasting import Quotes
from carl.evolution.targets.target import Example, Target
from carl_core.redaction import excerpt, spans

SMOKE_EXAMPLES = 2
ROOM_TO_GROW = 1000

_NAME = r"[A-Za-z_][\w.]*"
_PLACEHOLDER = re.compile(
    rf"\{{\{{\s*{_NAME}\s*\}}\}}|\$?\{{(?:{_NAME}|\d*)\}}|\$[A-Z_]{{2,}}\b|%\({_NAME}\)s"
)
# Scripts and emoji need the joiners.
_HARMLESS = "\n\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def usual_length(current: str) -> int:
    return max(2 * len(current), len(current) + ROOM_TO_GROW)


def placeholders(text: str) -> list[str]:
    return sorted(set(_PLACEHOLDER.findall(text)))


class Verifier:
    def __init__(self, target: Target, book: Book, longest: int) -> None:
        self._target, self._book, self.longest = target, book, longest
        sets = target.examples
        self._quotes = Quotes([*sets.train, *sets.dev, *sets.held_out], target.current)
        self._shown = {each.id for each in sets.train}

    def fault(self, text: str, tried: Collection[str], batch: Sequence[Example]) -> str | None:
        if not text:
            return "The prompt is empty."
        if text in tried:
            return "This very prompt has been tried already. Change it."
        if len(text) > self.longest:
            return f"It has {len(text)} characters, and the limit is {self.longest}."
        return (
            self._placeholders(text)
            or self._hidden(text)
            or self._pasted(text)
            or self._target.objection(text)
            or self._smoke(text, batch[:SMOKE_EXAMPLES])
        )

    def _placeholders(self, text: str) -> str | None:
        wanted, found = placeholders(self._target.current), placeholders(text)
        if lost := [each for each in wanted if each not in found]:
            return f"It has lost {', '.join(lost)}. Keep each placeholder as it is written."
        if wanted and (made_up := [each for each in found if each not in wanted]):
            return f"Nothing would fill in {', '.join(made_up)}. Add no placeholder."
        return None

    def _hidden(self, text: str) -> str | None:
        """Whoever approves it must be able to read all of it."""
        current = self._target.current
        for each in sorted(set(text) - set(current) - set(_HARMLESS)):
            if unicodedata.category(each) in ("Cc", "Cf", "Cs", "Co"):
                return f"It holds the invisible character U+{ord(each):04X}."
        if any(text[start:end] not in current for start, end in spans(text)):
            return "It holds what looks like a key or a password."
        return None

    def _pasted(self, text: str) -> str | None:
        if not (found := self._quotes.pasted(text)):
            return None
        example, words = found
        # Held-out examples stay unseen, even in an error.
        which = (
            f'an example ("{excerpt(words, 80)}")' if example.id in self._shown else "an example"
        )
        return f"It copies from {which}. State the rule instead, or make up an example."

    def _smoke(self, text: str, examples: Sequence[Example]) -> str | None:
        outcomes = self._book.scores(text, examples)
        if all(each.score is None for each in outcomes):
            return f"A trial run got no score: {excerpt(outcomes[0].feedback, 300)}"
        if not any(each.reply.strip() or each.score for each in outcomes):
            return "In a trial run the model said nothing."
        return None
