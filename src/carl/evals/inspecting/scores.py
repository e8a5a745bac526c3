"""The scores in an Inspect log, as one number for each sample."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from carl_core.errors import InputError, nearest
from carl_core.redaction import excerpt

if TYPE_CHECKING:
    from inspect_ai.log import EvalSample
    from inspect_ai.scorer import ScoreReducer

NO_ANSWER = "N"
GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, NO_ANSWER: 0.0}
WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
LONGEST_ERROR = 300


class Column(NamedTuple):
    scorer: str
    key: str | None = None
    """Within a score that is a dict or a list."""

    def __str__(self) -> str:
        return self.scorer if self.key is None else f"{self.scorer}.{self.key}"


class Reduced(NamedTuple):
    score: float | None
    status: str = "scored"
    error: str | None = None


def columns(samples: Sequence["EvalSample"]) -> list[Column]:
    found: dict[Column, None] = {}
    for sample in samples:
        for scorer, score in (sample.scores or {}).items():
            if not _is_unscored(score.value):
                found |= {Column(scorer, key): None for key in _parts(score.value)}
    # With no score at all, the first scorer may still say why.
    return list(found) or [Column(next((it for each in samples for it in each.scores or ()), ""))]


def choose(wanted: str | None, offered: Sequence[Column]) -> Column:
    """By default the first, and of a dict its first key."""
    for column in offered:
        if wanted in (None, str(column), column.scorer) or not column.scorer:
            return column
    raise no_such_scorer(str(wanted), [*map(str, offered)])


def no_such_scorer(wanted: str, names: Sequence[str]) -> InputError:
    close = nearest(wanted, names)
    return InputError(
        "carl.usage.invalid",
        f"The task gives no score '{wanted}'." + f" Did you mean '{close}'?" * bool(close),
        f"--scorer takes {', '.join(names)}.",
    )


def reduce(
    tries: Sequence["EvalSample"], epochs: int, column: Column, reducer: "ScoreReducer | None"
) -> Reduced:
    """Tries seldom fail at random, so a sample has a score only if each of its epochs has one."""
    if len(tries) < epochs:
        return Reduced(None, "missing", "Inspect did not run it")
    found = [_of_try(each, column) for each in tries]
    if lost := next((each for each in found if each.score is None), None):
        return lost
    status = "unparsed" if all(each.status == "unparsed" for each in found) else "scored"
    if reducer is None:
        return Reduced(fmean(each.score or 0 for each in found), status)
    together = reducer([(each.scores or {})[column.scorer] for each in tries])
    reduced = _as_number(_parts(together.value).get(column.key))
    return reduced if reduced.score is None else Reduced(reduced.score, status)


def _of_try(sample: "EvalSample", column: Column) -> Reduced:
    if sample.error:
        return Reduced(None, "error", excerpt(sample.error.message, LONGEST_ERROR))
    score = (sample.scores or {}).get(column.scorer)
    found = _as_number(_parts(score.value).get(column.key) if score else None)
    if score and score.reason and found.status == "missing":
        return found._replace(error=excerpt(score.reason, LONGEST_ERROR))
    return found


def _as_number(value: Any) -> Reduced:
    """As Inspect reads it, except that what it would count as 0 for want of better has no score."""
    known = GRADES.get(value, WORDS.get(value.lower())) if isinstance(value, str) else None
    if known is not None:
        return Reduced(known, "unparsed" if value == NO_ANSWER else "scored")
    try:
        number = math.nan if value is None else float(value)
    except (ValueError, OverflowError):
        return Reduced(None, "error", f"the score {excerpt(str(value), 40)!r} is not a number")
    return Reduced(number) if math.isfinite(number) else Reduced(None, "missing")


def _parts(value: Any) -> dict[str | None, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return {str(at): each for at, each in enumerate(value)}
    return {None: value}


def _is_unscored(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
