"""Held-out rows, and all that decides how a model is scored on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from carl.data.checking import LEAST_KEPT
from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.evals import measures
from carl.evals.evaluate import Evaluator
from carl.evals.examinee import Examinee
from carl.evals.labels import Labels
from carl.evals.making import Means
from carl.evals.scorers import LOG_LOSS, LOWER_IS_BETTER, OF_ANSWERS, Delegating
from carl_core.errors import InputError
from carl_core.hashing import hash_value


@dataclass(frozen=True)
class Exam:
    dataset: Dataset
    encoder: Encoder
    measure: measures.Measure
    max_new_tokens: int

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        encoder: Encoder,
        scorer: str,
        means: Means,
        max_new_tokens: int | None,
    ) -> "Exam":
        room = measures.eval_room(scorer, measures.reply_room(dataset.rows, encoder))
        return cls(dataset, encoder, measures.load_measure(scorer, means), max_new_tokens or room)

    @property
    def rows(self) -> list[Row]:
        return self.dataset.rows

    @property
    def scorer_name(self) -> str:
        return measures.name_of(self.measure)

    @property
    def higher_is_better(self) -> bool:
        return self.measure not in LOWER_IS_BETTER

    @property
    def checks_answers(self) -> bool:
        return self.scorer_name in OF_ANSWERS

    @cached_property
    def labels(self) -> Labels | None:
        return Labels.of(self.rows) if self.measure == LOG_LOSS else None

    def fitted(self, name: str, poll: Callable[[], None]) -> "Exam":
        """Without the rows that can't be scored."""

        def check(row: Row) -> None:
            poll()
            if self.labels:
                self.labels.check(row, self.encoder)
            measures.check_measurable(row, self.encoder, self.measure)

        exam = replace(self, dataset=keeping_enough(self.dataset, check, name))
        if exam.labels:
            # Only now is it known which labels there are.
            longest = exam.labels.longest(self.encoder)

            def has_room(row: Row) -> None:
                poll()
                longest.choices(row, self.encoder)

            exam = replace(exam, dataset=keeping_enough(exam.dataset, has_room, name))
            Labels.of(exam.rows).check_count(exam.dataset, name)
        return exam

    def doubt(self) -> str | None:
        if isinstance(self.measure, str):
            return None
        if isinstance(self.measure, Delegating):
            parts = self.measure.checked_by(self.rows)
        else:
            parts = [(self.measure, self.rows)]
        found = (measures.doubt_about_gold(rows, self.encoder, scorer) for scorer, rows in parts)
        return next(filter(None, found), None)

    def evaluator(self, policy: Examinee) -> Evaluator:
        return Evaluator(policy, self.encoder, self.measure, self.max_new_tokens, self.labels)


def rows_hash(dataset: Dataset) -> str:
    """Identifies a set of rows, whatever their order or their file."""
    return hash_value(sorted(row.id for row in dataset.rows))


def describe_rows(dataset: Dataset) -> dict[str, Any]:
    return {
        "path": dataset.source,
        "sha256": dataset.sha256,
        "columns": dataset.columns,
        "rows": len(dataset.rows),
        "dropped": len(dataset.dropped),
        "rows_hash": rows_hash(dataset),
    }


def keeping_enough(dataset: Dataset, check: Callable[[Row], None], name: str) -> Dataset:
    kept = dataset.keeping(check)
    if len(kept.rows) <= LEAST_KEPT * len(dataset.rows):
        raise InputError(
            "carl.data.too_few_rows",
            f"{len(kept.rows) or 'No'} {name} rows are left from {kept.name}. "
            f"Dropped: {kept.describe_drops()}.",
            "Mend those rows, or check --columns, the scorer and preprocessing.max_length. "
            "`carl data check` shows what the model is given.",
        )
    return kept
