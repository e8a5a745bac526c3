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


def _runs(words: Sequence[str], length: int) -> set[Phrase]:
    return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}


def _phrases(text: str) -> set[Phrase]:
    words = words_of(text)
    return _runs(words, min(QUOTE_WORDS, len(words))) if words else set()


def _all_runs(text: str) -> set[Phrase]:
    words = words_of(text)
    return {run for length in range(1, QUOTE_WORDS + 1) for run in _runs(words, length)}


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

    def pasted(self, text: str) -> tuple[Example, str] | None:
        """An example that the text gives away, and the words that do."""
        new, short = _all_runs(text) - self._original - self._template, dict[Phrase, Example]()
        for example, asked, answer in self._own:
            said = set() if self._has_labels else answer & new
            for run in sorted((asked & new) | said):
                if len(run) >= TELLING_WORDS or (run in asked and said):
                    return example, " ".join(run)
            # A numbered list has its 1, 2 and 3 whatever the answers are.
            short |= {run: example for run in said if len("".join(run)) > 1}
        if len(short) < SHORT_ANSWERS:
            return None
        return short[min(short)], ", ".join(" ".join(run) for run in sorted(short))
