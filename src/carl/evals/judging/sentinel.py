"""The deterministic scorer that stands beside the judges."""

import re
from collections.abc import Iterable, Sequence

from carl.data.rows import Row, normalise
from carl.evals.judging import questions
from carl.evals.judging.settings import OVERLAP
from carl.evals.making import Means, make_scorer
from carl.evals.measures import LABEL_WORDS
from carl.evals.numbers import is_number
from carl.evals.scorers import Attempt, BuiltIn, Score, Scorer, UnusableGold, score_each
from carl_core.errors import InputError

_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")
_COMMON = {
    *("a", "an", "and", "are", "as", "at", "be", "by", "for", "from", "has", "have", "in", "is"),
    *("it", "its", "of", "on", "or", "that", "the", "this", "to", "was", "were", "which", "with"),
}


class Overlap:
    """Of the words that the reference adds to the question, the share that the answer has."""

    name, best = OVERLAP, 1.0

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        return [*map(self._score, attempts)]

    def _score(self, attempt: Attempt) -> Score:
        whole = _words(questions.said(attempt.row.gold or ""))
        if not (wanted := whole - _words(questions.asked(attempt.row)) - _COMMON or whole):
            return Score(None, "error", UnusableGold("no answer to check against"))
        return Score(len(wanted & _words(questions.said(attempt.text))) / len(wanted))


def _words(text: str) -> set[str]:
    return {*_WORD.findall(normalise(text))}


class Sentinel:
    def __init__(self, name: str | None, means: Means) -> None:
        self._named: Scorer | None = None
        if name:
            self._named = Overlap() if name == OVERLAP else make_scorer(name, means)
        self._usual: dict[str, Scorer] = {it: BuiltIn.named(it) for it in ("numeric", "contains")}
        self._usual[OVERLAP] = Overlap()

    def scorer_for(self, row: Row) -> Scorer:
        """With none named, it goes by the row's own answer, so a row is scored alike in any set."""
        if self._named:
            return self._named
        if is_number(gold := row.gold or ""):
            return self._usual["numeric"]
        return self._usual["contains" if 0 < len(gold.split()) <= LABEL_WORDS else OVERLAP]

    def require_answers(self, rows: Iterable[Row]) -> None:
        """Before anything is spent."""
        named = self._named
        usual = named is None or isinstance(named, Overlap)
        needed = usual or (isinstance(named, BuiltIn) and named.needs_answer)
        if needed and not any(row.gold for row in rows):
            raise InputError(
                "carl.judge.no_sentinel",
                "Judges are always paired with a sentinel, and these rows have no answers for "
                f"{named.name if named else 'one'} to check against.",
                "Name the column of answers. Or set eval.judge.sentinel, or --sentinel, to a "
                "check that needs none: json, regex with a pattern, or file.py:function.",
            )

    def __call__(self, attempts: Sequence[Attempt]) -> list[Score]:
        if self._named:
            return score_each(self._named, attempts)
        return [self.scorer_for(attempt.row)([attempt])[0] for attempt in attempts]
