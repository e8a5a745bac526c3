"""Which rows a report shows. Of the others, only a few numbers are ever held."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from carl.evals.reporting.reading import Line, damaged, line_at, lines_of, number
from carl_core.hashing import derive_seed


@dataclass(frozen=True, slots=True)
class Mark:
    score: float | None
    phi: float | None
    replied: bool
    offset: int


@dataclass(frozen=True)
class Group:
    total: int
    rows: list[tuple[Line | None, Line]]
    """Each as it was before training, if that is known, and as it is."""


class Rows:
    def __init__(self, before: Path | None, after: Path, *, higher_is_better: bool) -> None:
        self._files, self._sign = (before, after), 1 if higher_is_better else -1
        self._before, self._after = _marks(before) if before else {}, _marks(after)
        self._shown: set[str] = set()
        self.gains = {
            name: self._sign * (now.score - then.score)
            for name, now in self._after.items()
            if (then := self._before.get(name)) and now.score is not None and then.score is not None
        }
        """Of the rows that have both scores. Positive is good."""
        marks = (*self._before.values(), *self._after.values())
        self.pass_fail = higher_is_better and {mark.score for mark in marks} <= {0, 1, None}

    def __len__(self) -> int:
        return len(self._after)

    @property
    def shown(self) -> int:
        return len(self._shown)

    def moved(self, sign: int, limit: int) -> Group:
        """Those that gained, or with -1 those that lost, by the most first."""
        names = [name for name, gain in self.gains.items() if sign * gain > 0]
        return self._group(names, limit, lambda name: -abs(self.gains[name]))

    def unscored(self, limit: int) -> Group:
        names = [name for name, mark in self._after.items() if mark.score is None]
        return self._group(names, limit, lambda name: 0)

    def worst(self, limit: int) -> Group:
        """Of those not shown yet. Where rows pass or fail, only those that fail."""
        scores = {n: it.score for n, it in self._replies() if it.score is not None}
        if self.pass_fail:
            scores = {n: 0 for n, score in scores.items() if not score and not self.gains.get(n)}
        return self._group([*scores], limit, lambda name: self._sign * scores[name])

    def least_sure(self, limit: int) -> Group:
        """Of those not shown yet."""
        phis = {name: it.phi for name, it in self._replies() if it.phi is not None}
        return self._group([*phis], limit, phis.__getitem__)

    def mean_phi(self, score: float) -> float | None:
        phis = [it.phi for it in self._after.values() if it.score == score and it.phi is not None]
        return fmean(phis) if phis else None

    def _replies(self) -> Iterable[tuple[str, Mark]]:
        return ((n, it) for n, it in self._after.items() if it.replied and n not in self._shown)

    def _group(self, names: list[str], limit: int, rank: Callable[[str], float]) -> Group:
        # Files are often sorted by label, so among equals the first few would be of one kind.
        picked = heapq.nsmallest(limit, names, key=lambda name: (rank(name), derive_seed(name)))
        picked.sort(key=lambda name: (rank(name), self._after[name].offset))
        self._shown.update(picked)
        return Group(len(names), list(map(self._lines, picked)))

    def _lines(self, name: str) -> tuple[Line | None, Line]:
        (before, after), then = self._files, self._before.get(name)
        earlier = line_at(before, then.offset) if before and then else None
        return earlier, line_at(after, self._after[name].offset)


def _marks(path: Path) -> dict[str, Mark]:
    marks = {}
    for offset, line in lines_of(path):
        if "id" not in line:
            raise damaged(path, "a line has no `id`")
        score, phi = number(line.get("score")), number(line.get("phi"))
        marks[str(line["id"])] = Mark(score, phi, line.get("completion") is not None, offset)
    return marks
