"""What a review leaves in the rows of an eval set, and how such a set is identified."""

from dataclasses import dataclass
from typing import Any

from carl.data.dataset import Dataset
from carl.data.rows import Row
from carl.data.values import unpacked
from carl.evals.exam import rows_hash
from carl.evals.judging.questions import said
from carl.runtime import registry
from carl.runtime.runs import Run
from carl_core.errors import InputError, too_new
from carl_core.hashing import hash_value

COLUMN = "carl_review"
FORMAT = 1
RULINGS = {"pass": 1.0, "fail": 0.0, "tie": 0.5}


@dataclass(frozen=True)
class Mark:
    version: int
    root: str
    """The hash of the set that no review had touched."""
    rulings: list[dict[str, Any]]
    """Each has a `completion`, the `rubric` that it was ruled under, and the `ruling`."""

    def stored(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    def digest(self) -> str | None:
        ruled = sorted([it["completion"], it["rubric"], it["ruling"]] for it in self.rulings)
        return hash_value(ruled)[:16] if ruled else None

    def has_others_than(self, rubric: str) -> bool:
        return any(each["rubric"] != rubric for each in self.rulings)

    def ruling_on(self, completion: str, rubric: str) -> float | None:
        same = (it for it in reversed(self.rulings) if is_about(it, completion, rubric))
        return next((RULINGS[each["ruling"]] for each in same), None)


def is_about(ruling: dict[str, Any], completion: str, rubric: str) -> bool:
    return bool(ruling["rubric"] == rubric and ruling["completion"] == said(completion))


def read(value: Any, line: int) -> Mark | None:
    if not (stored := unpacked(value)):
        return None
    try:
        if int(stored["format"]) > FORMAT:
            raise too_new(f"The review on line {line}", stored["format"], FORMAT)
        rulings = [
            {key: str(each[key]) for key in ("completion", "rubric", "ruling", "by")}
            for each in stored["rulings"]
        ]
        if any(each["ruling"] not in RULINGS for each in rulings):
            raise ValueError
        return Mark(int(stored["version"]), str(stored["root"]), rulings)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            "carl.data.unreadable",
            f"The {COLUMN} column on line {line} is not as `carl eval review` wrote it.",
            "Put it back as it was, or empty it.",
        ) from error


def mark_of(row: Row) -> Mark | None:
    return read(row.columns.get(COLUMN), row.line)


def identify(dataset: Dataset) -> dict[str, Any]:
    """A row's id leaves out its rulings, so a reviewed set's hash has them added."""
    marks = {row.id: mark for row in dataset.rows if (mark := mark_of(row))}
    ruled = {id: digest for id, mark in marks.items() if (digest := mark.digest())}
    own = hash_value([rows_hash(dataset), ruled]) if ruled else rows_hash(dataset)
    if not marks:
        return {"test_set": own}
    newest = max(marks.values(), key=lambda mark: mark.version)
    return {"test_set": own, "test_set_version": newest.version, "test_set_root": newest.root}


def counted(dataset: Dataset, run: Run) -> dict[str, Any]:
    """Reviewed rows are no fresh test, so every version counts with the first."""
    found = identify(dataset)
    root = found.get("test_set_root", found["test_set"])
    return found | {"test_set_uses": registry.count_test_set_use(root, run)}
