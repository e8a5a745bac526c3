"""`log_loss`: a model's probabilities for a closed set of labels, and what they add up to."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.engine.types import Example
from carl.evals.scorers import LOG_LOSS, THOUGHT_END, plain
from carl_core.errors import InputError

MOST_LABELS = 64
CHOSEN, REJECTED = "chosen", "rejected"

Forecast = tuple[Mapping[str, float], str]
"""One row's probability for each label, and which is right."""


@dataclass(frozen=True)
class Labels:
    spellings: Mapping[str, str] = field(default_factory=dict)
    """How each is written as a reply: in the way that the rows most often have it."""
    pairs: bool = False
    """Each row brings its own two choices instead."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Labels":
        if any(row.chosen for row in rows):
            return cls(pairs=True)
        counts = Counter(filter(plain, map(_written, rows)))
        commonest_last = sorted(counts, key=lambda text: (counts[text], text))
        return cls(dict(sorted({plain(text): text for text in commonest_last}.items())))

    def gold(self, row: Row) -> str:
        return CHOSEN if self.pairs else plain(_written(row))

    def choices(self, row: Row, encoder: Encoder) -> dict[str, Sequence[Example]]:
        if self.pairs:
            pair = encoder.pair(row, encoder.chat.context)
            return {CHOSEN: pair.chosen, REJECTED: pair.rejected}
        return {label: _as_reply(row, text, encoder) for label, text in self.spellings.items()}

    def longest(self, encoder: Encoder) -> "Labels":
        """A prompt that has room for this one has room for all."""
        by_length = sorted(self.spellings.items(), key=lambda it: len(encoder.chat.reply(it[1])))
        return Labels(dict(by_length[-1:]), self.pairs)

    def check(self, row: Row, encoder: Encoder) -> None:
        """Raises `BadRow` unless the row's own label can be scored."""
        if self.pairs:
            encoder.pair(row, encoder.chat.context)
        elif self.gold(row):
            _as_reply(row, _written(row), encoder)
        else:
            raise BadRow(f"no label, which the {LOG_LOSS} scorer needs")

    def check_count(self, dataset: Dataset, name: str) -> None:
        if self.pairs or 2 <= (count := len(self.spellings)) <= MOST_LABELS:
            return
        raise InputError(
            "carl.eval.labels",
            f"{LOG_LOSS} needs 2 to {MOST_LABELS} different labels, and the {name} rows of "
            f"{dataset.name} have {count}.",
            "Hold out rows with other labels too, or score by exact."
            if count < 2
            else "Score short answers by exact, and free text by loss or bits_per_character.",
        )


def _written(row: Row) -> str:
    return (row.gold or "").rpartition(THOUGHT_END)[2].strip()


def _as_reply(row: Row, text: str, encoder: Encoder) -> list[Example]:
    turns = [turn | {"weight": 0} for turn in row.prompt]
    turns.append({"role": "assistant", "content": text})
    examples = encoder.examples(Row(row.line, turns, tools=row.tools))
    # Cut short, a label would seem likelier than it is.
    if len(examples[-1].tokens) > (context := encoder.chat.context):
        raise BadRow(f"a prompt and a label over the model's {context} tokens")
    return examples


def surprises(logprobs: Mapping[str, float]) -> dict[str, float]:
    """Each label's -ln p, once the probabilities are made to add up to 1."""
    top, *others = sorted(logprobs.values(), reverse=True)
    rest = math.log1p(math.fsum(math.exp(value - top) for value in others))
    return {label: top - value + rest for label, value in logprobs.items()}


def guessing_loss(golds: Sequence[str]) -> float:
    """The log loss of knowing how common each label is, and nothing about the prompt."""
    counts = Counter(golds)
    return fmean(math.log(len(golds) / counts[gold]) for gold in golds)


def metrics(forecasts: Sequence[Forecast], *, pairs: bool) -> dict[str, float | None]:
    if not forecasts:
        return dict.fromkeys(("brier", "roc_auc", "label_accuracy"))
    # The chosen side is always right, so each pair also counts with its sides swapped.
    swapped = [
        ({CHOSEN: p[REJECTED], REJECTED: p[CHOSEN]}, REJECTED) for p, _ in forecasts if pairs
    ]
    return {
        "brier": fmean(_brier(*each) for each in forecasts),
        "roc_auc": _roc_auc([*forecasts, *swapped]),
        "label_accuracy": fmean(_credit(*each) for each in forecasts),
    }


def _brier(probabilities: Mapping[str, float], gold: str) -> float:
    errors = math.fsum((p - (label == gold)) ** 2 for label, p in probabilities.items())
    return errors / 2 if len(probabilities) == 2 else errors


def _credit(probabilities: Mapping[str, float], gold: str) -> float:
    """Labels that tie for the lead share it, so that their order plays no part."""
    top = max(probabilities.values())
    return (probabilities[gold] == top) / sum(p == top for p in probabilities.values())


def _roc_auc(forecasts: Sequence[Forecast]) -> float | None:
    areas = []
    for label in sorted({gold for _, gold in forecasts}):
        own = [p[label] for p, gold in forecasts if gold == label]
        if rest := sorted(p[label] for p, gold in forecasts if gold != label):
            # Those below, and half of those level with it.
            beaten = sum(bisect_left(rest, p) + bisect_right(rest, p) for p in own) / 2
            areas.append(beaten / (len(own) * len(rest)))
    return fmean(areas) if areas else None
