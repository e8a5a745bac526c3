"""Judging a file of completions: what is gathered as its rows go by."""

from collections.abc import Mapping, Sequence
from typing import Any

from carl.data.readers import Files
from carl.data.sources import short_name
from carl.evals.judging import concluding, marks, summary
from carl.evals.judging.dockets import Item, Origin
from carl.evals.judging.panel import Panel
from carl.evals.scorers import Attempt, Score
from carl_core.hashing import hash_value


class Filing:
    def __init__(self, panel: Panel, source: str) -> None:
        self.panel, self._source, self._sha256 = panel, source, Files(source).sha256()
        self._details: list[dict[str, Any]] = []
        self._items: list[Item] = []
        self._mark: marks.Mark | None = None

    def check(self, attempts: Sequence[Attempt]) -> None:
        """The file's opening rows, before any is paid for."""
        if not self._details:
            self.panel.check([attempt.row for attempt in attempts])

    def add(self, place: int, attempt: Attempt, score: Score) -> None:
        assert score.details
        self._details.append(score.details)
        self._mark = self._mark or marks.mark_of(attempt.row)
        if score.details["doubt"]:
            self._items.append(Item.of(str(place), attempt.row, attempt.text, score.details))

    def conclude(self, columns: Mapping[str, str]) -> dict[str, Any]:
        """The keys that judging adds to the result."""
        panel, mark = self.panel, self._mark
        judging = summary.summarise(self._details, panel.settings) | {"cost": panel.bench.cost()}
        origin = Origin(
            source=self._source,
            columns={**columns},
            root=mark.root if mark else self._sha256,
            version=mark.version if mark else 1,
            sha256=self._sha256,
        )
        id = hash_value([origin.model_dump(), judging["panel"]])[:10]
        review = concluding.for_review(panel, id, short_name(self._source), origin, self._items)
        warnings = [{"code": c, "message": m} for c, m in concluding.cautions(panel, judging)]
        return {"judging": judging | {"review": review}, "warnings": warnings}
