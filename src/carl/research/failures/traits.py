"""What failing rows have in common, beyond what chance would give them."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from carl.data.curation.overlap import question
from carl.data.curation.phrases import words_of
from carl.data.rows import Row

FEWEST_ROWS = 3
CHANCE = 0.05
"""Of naming a trait where there is none, however many are tried."""
LONGEST_WORD = 40


class Trait(NamedTuple):
    key: str
    saying: str
    rows: frozenset[int]


def traits_of(rows: Sequence[Row]) -> list[Trait]:
    """Those of enough rows. Of several that pick out the same rows, the easiest to aim at."""
    asked = [question(row) for row in rows]
    found = []
    holders: defaultdict[str, set[int]] = defaultdict(set)
    digits = []
    for at, text in enumerate(asked):
        words = [word for word in words_of(text) if len(word) <= LONGEST_WORD]
        for phrase in (*words, *map(" ".join, pairwise(words))):
            holders[phrase].add(at)
        digits.append(max(map(len, re.findall(r"\d+", text)), default=0))
    for least in range(1, 7):
        saying = "the prompt has a number" + f" of {least} digits or more" * (least > 1)
        having = frozenset(at for at, count in enumerate(digits) if count >= least)
        found.append(Trait(f"digits {least}", saying, having))
    found += [
        Trait(f"words {phrase}", f"the prompt has '{phrase}'", frozenset(holders[phrase]))
        for phrase in sorted(holders, key=lambda phrase: (phrase.count(" "), -len(phrase), phrase))
        if len(holders[phrase]) >= FEWEST_ROWS
    ]
    answers = [row.taught.reply or "" for row in rows]
    found += [_longest("prompt", asked), _longest("right answer", answers)]
    return [*{each.rows: each for each in reversed(found) if each.rows}.values()][::-1]


def _longest(part: str, texts: list[str]) -> Trait:
    sizes = [len(text.split()) for text in texts]
    usual = sorted(sizes)[(3 * len(sizes) - 1) // 4]
    longer = frozenset(at for at, size in enumerate(sizes) if size > usual)
    return Trait(f"long {part}", f"the {part} has over {usual} words", longer)


def telling(traits: Sequence[Trait], failing: Set[int], among: Set[int]) -> Trait | None:
    """The trait that best tells `failing` from the rest of `among`, by Fisher's exact test."""
    tried = []
    for trait in traits:
        if FEWEST_ROWS <= (having := len(trait.rows & among)) < len(among):
            hits = len(trait.rows & failing)
            rare = hits >= FEWEST_ROWS and hits * len(among) > having * len(failing)
            tried.append((_tail(hits, having, len(failing), len(among)) if rare else 1, trait))
    chance, best = min(tried, key=lambda each: each[0], default=(1, None))
    return best if tried and chance * len(tried) <= CHANCE else None


def _tail(hits: int, having: int, failing: int, total: int) -> float:
    """The chance that at least so many of the failing rows have it."""

    def ways(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    return math.fsum(
        math.exp(ways(having, k) + ways(total - having, failing - k) - ways(total, failing))
        for k in range(hits, min(having, failing) + 1)
    )
