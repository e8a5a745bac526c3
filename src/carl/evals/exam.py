"""Held-out rows, and all that decides how a model is scored on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from carl.data.checking import LEAST_KEPT
from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.evals import measures
from carl.evals.evaluate import Evaluator
from carl_core.errors import InputError
from carl_core.hashing import hash_value

if TYPE_CHECKING:
    from carl.engine.policy import Policy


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
        pattern: str | None,
        max_new_tokens: int | None,
    ) -> "Exam":
        room = measures.eval_room(scorer, measures.reply_room(dataset.rows, encoder))
        return cls(dataset, encoder, measures.load_measure(scorer, pattern), max_new_tokens or room)

    @property
    def rows(self) -> list[Row]:
        return self.dataset.rows

    @property
    def scorer_name(self) -> str:
        return measures.name_of(self.measure)

    def fitted(self, name: str, poll: Callable[[], None]) -> "Exam":
        """Without the rows that can't be scored."""

        def check(row: Row) -> None:
            poll()
            measures.check_measurable(row, self.encoder, self.measure)

        return replace(self, dataset=keeping_enough(self.dataset, check, name))

    def doubt(self) -> str | None:
        if isinstance(self.measure, str):
            return None
        return measures.doubt_about_gold(self.rows, self.encoder, self.measure)

    def evaluator(self, policy: "Policy") -> Evaluator:
        return Evaluator(policy, self.encoder, self.measure, self.max_new_tokens)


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
