"""How a memory fades, how use strengthens and promotes it, and how well it fits a query."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

_DAY = 86400
LAYERS = ("echo", "attention", "working", "short", "long", "permanent")
HALF_LIVES = (5, 60, 3600, 7 * _DAY, 365 * _DAY, math.inf)
"""In seconds."""
PERMANENT = len(LAYERS) - 1

LIFE = 5
"""Half-lives without use, after which a memory has faded."""
SPACING = 0.5
"""A use counts toward promotion only this many half-lives after the last one that did."""
USES_TO_PROMOTE = 2
NEAR_THE_BEST = 1 / 3
"""A match with less than this share of the best one's relevance is noise."""


@dataclass(frozen=True)
class Trace:
    """Times are seconds since the epoch."""

    layer: int
    used: float
    counted: float
    """When it entered this layer, or last had a use that counted."""
    uses: int = 0

    def strength(self, now: float) -> float:
        # A clock that was set back makes nothing stronger than new.
        return math.pow(0.5, max(0.0, now - self.used) / HALF_LIVES[self.layer])

    @property
    def fades(self) -> float:
        return self.used + LIFE * HALF_LIVES[self.layer]

    def reinforced(self, now: float, ceiling: int = PERMANENT) -> "Trace":
        """At full strength again, and promoted if that is due, but never past `ceiling`."""
        fresh = replace(self, used=max(now, self.used))
        if self.layer >= ceiling or now - self.counted < SPACING * HALF_LIVES[self.layer]:
            return fresh
        if self.uses + 1 < USES_TO_PROMOTE:
            return replace(fresh, counted=now, uses=self.uses + 1)
        return Trace(self.layer + 1, fresh.used, now)


_COMMON = frozenset(
    re.findall(
        r"\w+",
        """a about after again all also am an and any anything are as at be been before but by can
        could d did do does don for from get had has have he her here him his how i if in into is it
        its just know ll m me my no not of on one or our out please re recall remember s said she
        should so some something t tell than that the their them then there these they this those
        to up us ve was we were what when where which who why will with would you your""",
    )
)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")


def terms(text: str) -> set[str]:
    """The stems of the words that say what a text is about."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    found: set[str] = set()
    for run, word in _WORD.findall(unicodedata.normalize("NFC", plain)):
        # Where words aren't spaced, pairs of characters stand in for them.
        found.update(run[at : at + 2] for at in range(max(len(run) - 1, bool(run))))
        if word and word not in _COMMON:
            found.add(_stem(word))
    return found


def _stem(word: str) -> str:
    if not word.isalpha():
        return word
    for ending in (r"(?<![su])s$", r"(ing|ed|ence|ation|ate)$", r"(at|[eiy]+)$"):
        if len(shorter := re.sub(ending, "", word)) >= 3:
            word = shorter
    return re.sub(r"(.)\1$", r"\1", word)


def relevance(query: str, texts: Sequence[str]) -> list[float]:
    """For each text, the share of the query that it holds. A rare word weighs more."""
    wanted = terms(query)
    held = [wanted & terms(text) for text in texts]
    spread = Counter(term for each in held for term in each)
    weights = {term: math.log(1 + len(texts) / max(spread[term], 1)) for term in wanted}
    whole = math.fsum(weights.values())
    return [math.fsum(weights[term] for term in each) / whole if each else 0.0 for each in held]


def ranked(query: str, texts: Sequence[str], strengths: Sequence[float]) -> list[int]:
    """The places of the texts that fit, best first. Fading costs at most half of a score."""
    fits = relevance(query, texts)
    least = NEAR_THE_BEST * max(fits, default=0)
    found = [at for at, fit in enumerate(fits) if fit and fit >= least]
    return sorted(found, key=lambda at: -fits[at] * (1 + strengths[at]))
