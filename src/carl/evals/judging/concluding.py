"""What is said and kept once judges have scored a set of rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from carl.data.dataset import Dataset
from carl.evals.evaluate import Result
from carl.evals.exam import Exam
from carl.evals.judging import dockets, families, marks, summary
from carl.evals.judging.dockets import Docket, Item, Origin
from carl.evals.judging.panel import Panel
from carl.runtime.journal import Journal
from carl.runtime.runs import Run

Cautions = Iterator[tuple[str, str]]


def origin_of(dataset: Dataset, run: Run) -> Origin:
    known, described = marks.identify(dataset), run.surface()["data"]
    trained = described.get("train", {}).get("path")
    return Origin(
        source=dataset.source,
        columns=run.named_columns("test"),
        root=known.get("test_set_root", known["test_set"]),
        version=known.get("test_set_version", 1),
        ids=[row.id for row in dataset.rows],
        is_split="ids" in described["test"] or trained == dataset.source,
    )


def for_review(
    panel: Panel, id: str, subject: str, origin: Origin, items: Sequence[Item]
) -> dict[str, Any]:
    asked: dict[str, Any] = {"rubric": panel.settings.rubric, "mode": panel.settings.mode}
    docket = Docket(
        id=id, subject=subject, origin=origin, rubric_hash=panel.rubric, items=[*items], **asked
    )
    return dockets.file(docket, panel.context.cwd)


def review_of_run(exam: Exam, run: Run, *scorings: Sequence[Result]) -> dict[str, Any]:
    """Every model's doubtful answers, since settling only one's would tilt a comparison."""
    assert isinstance(exam.measure, Panel)
    items = [
        Item.of(row.id, row, result.completion or "", result.details)
        for results in scorings
        for row, result in zip(exam.rows, results, strict=True)
        if result.details and result.details["doubt"]
    ]
    return for_review(exam.measure, run.id, f"run {run.id}", origin_of(exam.dataset, run), items)


def summarised(panel: Panel, results: Sequence[Result]) -> dict[str, Any]:
    return summary.summarise([each.details for each in results if each.details], panel.settings)


def of_evaluation(exam: Exam, results: Sequence[Result], journal: Journal) -> dict[str, Any]:
    """The keys that judging adds to the result of `carl eval run`."""
    if not isinstance(panel := exam.measure, Panel):
        return {}
    judging = summarised(panel, results) | {"cost": panel.bench.cost()}
    for code, message in cautions(panel, judging):
        journal.warn(code, message)
    return {"judging": judging | {"review": review_of_run(exam, journal.run, results)}}


def cautions(panel: Panel, judging: dict[str, Any]) -> Cautions:
    """For one model's answers. `judging` has the cost."""
    yield from families.cautions(panel.settings)
    yield from summary.cautions(judging)
    yield from summary.cost_cautions(judging["cost"])
