"""Whether a text quotes the examples that it is scored on."""

from collections import Counter
from collections.abc import Sequence

from carl.data.curation.phrases import words_of
from carl.evolution.targets.target import Example

Phrase = tuple[str, ...]

QUOTE_WORDS = 7
"""A shorter run is shared by chance, unless it is all that an example asks."""
TELLING_WORDS = 3
"""A whole question or answer with fewer may be in any text."""
TEMPLATE_SHARE = 0.2
SHORT_ANSWERS = 3
"""So many short answers in one text are no chance."""
NEAR = 8
"""In words: how soon an answer follows its key in a table of them."""
EVERYDAY = 31
"""Any text may hold a number up to this, with zeros after it: a day, a list's item, 60 minutes."""


def _runs(words: Sequence[str], length: int) -> set[Phrase]:
    return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}


def _phrases(text: str) -> set[Phrase]:
    words = words_of(text)
    return _runs(words, min(QUOTE_WORDS, len(words))) if words else set()


def _all_runs(text: str) -> set[Phrase]:
    words = words_of(text)
    return {run for length in range(1, QUOTE_WORDS + 1) for run in _runs(words, length)}


def _is_everyday(run: Phrase) -> bool:
    text = "".join(run)
    digits = text.strip("0")
    return len(text) < 2 or (text.isdecimal() and len(digits) < 3 and int(digits or 0) <= EVERYDAY)


def _is_a_sum(run: Phrase) -> bool:
    """Worked answers share `3 * 4 = 12` by chance."""
    signs = sum(not word.isalnum() for word in run)
    return len(run) == QUOTE_WORDS and signs > 2 and not any(word.isalpha() for word in run)


class Quotes:
    def __init__(self, examples: Sequence[Example], original: str) -> None:
        """What the `original` text already held is its author's business."""
        self._original = _all_runs(original)
        answers = [each.answer for each in examples if each.answer]
        # A prompt may well list the labels, and a label tells nothing of which row has it.
        self._has_labels = 2 * len({tuple(words_of(each)) for each in answers}) <= len(answers)
        self._own = [(it, _phrases(it.asked), _phrases(it.answer or "")) for it in examples]
        counts = Counter(run for _, asked, answer in self._own for run in asked | answer)
        most = max(2, TEMPLATE_SHARE * len(examples))
        self._template = {run for run, count in counts.items() if count > most}
        self._keys = self._telling(examples)

    def _telling(self, examples: Sequence[Example]) -> dict[Phrase, tuple[Example, Phrase]]:
        """The few words that only one example asks, with its answer, or the number it ends in."""
        own = [(it, _runs(words_of(it.asked), TELLING_WORDS)) for it in examples]
        counts = Counter(run for _, runs in own for run in runs)
        keys: dict[Phrase, tuple[Example, Phrase]] = {}
        for example, runs in own:
            if not (words := words_of(example.answer or "")):
                continue
            if words[-1].isdecimal() and len(words) > TELLING_WORDS:
                words = words[-1:]
            if not self._has_labels or "".join(words).isdecimal():
                keys |= {run: (example, tuple(words)) for run in runs if counts[run] == 1}
        return keys

    def pasted(self, text: str) -> tuple[Example, str] | None:
        """An example that the text gives away, and the words that do."""
        return self._quoted(text) or self._tabled(text)

    def _quoted(self, text: str) -> tuple[Example, str] | None:
        new, short = _all_runs(text) - self._original - self._template, dict[Phrase, Example]()
        for example, asked, answer in self._own:
            said = set() if self._has_labels else {it for it in answer & new if not _is_a_sum(it)}
            for run in sorted((asked & new) | said):
                if len(run) >= TELLING_WORDS or (run in asked and said):
                    return example, " ".join(run)
            short |= {run: example for run in said if not _is_everyday(run)}
        if len(short) < SHORT_ANSWERS:
            return None
        # Only one example's words: the others may be held out.
        return short[min(short)], " ".join(min(short))

    def _tabled(self, text: str) -> tuple[Example, str] | None:
        words, found = words_of(text), {}
        for at in range(len(words)):
            key, after = tuple(words[at : at + TELLING_WORDS]), at + TELLING_WORDS
            if key in self._keys and key not in self._original:
                example, answer = self._keys[key]
                if answer in _runs(words[after : after + NEAR + len(answer)], len(answer)):
                    found[example] = " ".join(key)
        return next(iter(found.items())) if len(found) >= SHORT_ANSWERS else None
