"""Scorers serve as rewards in training and as the measure in evaluation."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

from carl.data.rows import Row, normalise
from carl.evals.numbers import final_number, is_formula

THOUGHT_END = "</think>"
LOSS, PREFERENCE = "loss", "preference"
LOG_LOSS, BITS = "log_loss", "bits_per_character"
LIKELIHOODS = (LOSS, PREFERENCE, LOG_LOSS, BITS)
"""These are measured on the model rather than on its text, so none is a `Scorer`."""
LOWER_IS_BETTER = (LOSS, LOG_LOSS, BITS)
JUDGE, CODE, CALCULATOR = "judge", "code", "calculator"


@dataclass(frozen=True)
class Attempt:
    row: Row
    text: str
    tokens: Sequence[int] = ()
    played: "Score | None" = None
    """For the last reply of an episode: what its environment gave."""


@dataclass(frozen=True)
class Score:
    """Wrong, unparsed and a scorer's error are three things. The first two score 0."""

    value: float | None
    status: Literal["scored", "unparsed", "missing", "error"] = "scored"
    error: Exception | None = None
    details: dict[str, Any] | None = None
    """How it came about, as JSON. It is kept with the row."""


class Scorer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def best(self) -> float | None:
        """The highest possible score, where that is known."""

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]: ...


@runtime_checkable
class Delegating(Protocol):
    """A scorer that costs too much to try on every gold reply, so others are tried for it."""

    def checked_by(self, rows: Sequence[Row]) -> list[tuple[Scorer, list[Row]]]: ...


def score_each(scorer: Scorer, attempts: Sequence[Attempt]) -> list[Score]:
    """One bad row fails a whole batch, so this finds out which rows are really at fault."""
    scores = scorer(attempts) if attempts else []
    found = zip(attempts, scores, strict=True)
    return [scorer([attempt])[0] if score.error else score for attempt, score in found]


class UnusableGold(ValueError):
    """The row's own answer is not something that this scorer can check against."""


def plain(text: str) -> str:
    return normalise(text).removesuffix(".")


def _required(gold: str | None) -> str:
    if gold is None:
        raise UnusableGold("no answer to check against")
    return gold


def _exact(text: str, gold: str | None) -> bool:
    return plain(text) == plain(_required(gold))


_SPACED_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"
"""Of a script whose words stand apart: not Thai, Lao, Chinese, Japanese or Korean."""


def _contains(text: str, gold: str | None) -> bool:
    wanted = plain(_required(gold))
    before = f"(?<!{_SPACED_LETTER})" * bool(re.match(_SPACED_LETTER, wanted))
    after = f"(?!{_SPACED_LETTER})" * bool(re.match(_SPACED_LETTER, wanted[-1:]))
    # 5 is not in 4.5, 1/5 or -5.
    before += r"(?<!\d[.,/])(?<!^-)(?<!\W-)" * wanted[:1].isdigit()
    after += r"(?![.,/]\d)" * wanted[-1:].isdigit()
    return re.search(before + re.escape(wanted) + after, normalise(text)) is not None


def _numeric(text: str, gold: str | None) -> bool | None:
    if is_formula(gold := _required(gold)):
        raise UnusableGold("an answer that is a formula and not a number")
    if (expected := final_number(gold)) is None:
        raise UnusableGold("an answer with no number in it")
    return None if (given := final_number(text)) is None else given == expected


def _regex(text: str, gold: str | None, pattern: str | None = None) -> bool | None:
    """What `pattern` captures must be the answer. With none, the answer is the pattern."""
    if pattern is None:
        try:
            return re.search(_required(gold), text) is not None
        except re.error as error:
            raise UnusableGold("an answer that is not a regular expression") from error
    if not (found := re.search(pattern, text)):
        return None
    return gold is None or _exact(found[1 if found.lastindex else 0] or "", gold)


def _json(text: str, gold: str | None) -> bool | None:
    try:
        expected = None if gold is None else _canonical_json(gold)
    except ValueError as error:
        raise UnusableGold("an answer that is not JSON") from error
    fenced = re.search(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE)
    bare = text.lstrip().startswith(("{", "[", '"'))
    try:
        given = _canonical_json(text if bare or not fenced else fenced[1].partition("\n```")[0])
    except (ValueError, RecursionError):
        return None
    return expected in (None, given)


def _canonical_json(text: str) -> str:
    """Compared as text, because in Python `true` would equal 1."""

    def number(spelling: str) -> Any:
        return int(value) if (value := float(spelling)).is_integer() else value

    return json.dumps(json.loads(text, parse_float=number), sort_keys=True)


Check = Callable[[str, str | None], bool | None]
"""From a completion and the gold answer: right, wrong, or None if no answer can be found in it."""

CHECKS: dict[str, Check] = {
    "exact": _exact,
    "contains": _contains,
    "numeric": _numeric,
    "regex": _regex,
    "json": _json,
}
OF_ANSWERS = (*CHECKS, CALCULATOR)
"""These compare with the gold answer, so that guessing the commonest would score."""
PASS_FAIL = (*OF_ANSWERS, CODE)
"""Each gives 0 or 1, so its mean is an accuracy."""
OF_TEXT = (*CHECKS, CODE, JUDGE, CALCULATOR)
"""Every built-in name for a scorer of what a model writes."""


@dataclass(frozen=True)
class BuiltIn:
    name: str
    check: Check
    best: float = 1.0

    @classmethod
    def named(cls, name: str, pattern: str | None = None) -> "BuiltIn":
        captures = name == "regex" and pattern is not None
        return cls(name, partial(_regex, pattern=pattern) if captures else CHECKS[name])

    @property
    def needs_answer(self) -> bool:
        return self._score(Attempt(Row(0), "")).error is not None

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        return [self._score(attempt) for attempt in attempts]

    def _score(self, attempt: Attempt) -> Score:
        text, gold = attempt.text, attempt.row.gold
        if self.name != "regex":
            # A model's thinking is not its answer.
            text, gold = text.rpartition(THOUGHT_END)[2], gold and gold.rpartition(THOUGHT_END)[2]
        try:
            right = self.check(text, gold)
        except UnusableGold as error:
            return Score(None, "error", error)
        return Score(0.0, "unparsed") if right is None else Score(float(right))
