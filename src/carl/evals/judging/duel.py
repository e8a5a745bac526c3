"""Two models' answers to the same rows, judged head to head."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from carl.data.dataset import Dataset
from carl.data.sources import reading
from carl.evals import paired, score_files, standalone, stored_scores
from carl.evals.judging import backing, concluding, flags, questions, summary
from carl.evals.judging.dockets import Item
from carl.evals.judging.panel import Panel
from carl.evals.judging.questions import Question
from carl.evals.judging.voting import Vote, majority
from carl.evals.scorers import JUDGE, LIKELIHOODS, Attempt
from carl.runtime.operation import Context, Use
from carl.runtime.runs import BASELINE, CANDIDATE, Run
from carl_core.errors import InputError
from carl_core.files import read_lines
from carl_core.hashing import hash_value

Note = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    name: str
    answers: dict[str, Attempt] = field(repr=False)
    tested: tuple[Dataset, Run] | None = None


def uses(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    runs = _runs(context, arguments)
    for run in runs:
        yield Use("read", run.path)
        # A run keeps only the end of each prompt, so its rows are read again.
        yield from reading(run.surface()["data"].get("test", {}).get("path"))
    yield from flags.uses(JUDGE, context, arguments, *_inherited(runs))


def compare(context: Context, arguments: Mapping[str, Any]) -> dict[str, Any]:
    means = flags.means(JUDGE, context, arguments, *_inherited(_runs(context, arguments)))
    assert means.judge
    # A person's rulings on single answers are the ones that count here.
    panel = Panel(means.judge.model_copy(update={"mode": "grade"}), means)
    located = stored_scores.locate_sides(arguments["baseline"], arguments["candidate"], context)
    sides = [_contender(found, file, context) for found, file in located]
    found = _compared(sides, panel, arguments["min_gain"], arguments["margin"], arguments["common"])
    cautions = concluding.cautions(panel, found["judging"])
    return found | {"warnings": [{"code": code, "message": text} for code, text in cautions]}


def _runs(context: Context, arguments: Mapping[str, Any]) -> list[Run]:
    sides = stored_scores.locate_sides(arguments["baseline"], arguments["candidate"], context)
    return [found for found, _ in sides if isinstance(found, Run)]


def _inherited(runs: Sequence[Run]) -> tuple[str | None, Run | None]:
    """The pattern and the run whose judge settings stand in for missing flags."""
    judged = [run for run in runs if run.config()["eval"].get("judge")]
    return (judged[-1].config()["eval"]["pattern"], judged[-1]) if judged else (None, None)


def _contender(found: Run | Path, file: str, context: Context) -> Contender:
    if not isinstance(found, Run):
        return Contender(found.name, score_files.answers_in(str(found)))
    side = stored_scores.of_run(found, file)
    if side.scorer in LIKELIHOODS:
        before = " --before" * (file == BASELINE)
        raise InputError(
            "carl.eval.no_scores",
            f"Run {found.id} was scored by {side.scorer}, so it kept only a few short replies.",
            f"Have it write them all, and compare that run: `carl eval run {found.id}{before} "
            "--scorer contains`.",
        )
    dataset = standalone.tested_rows(found, context)
    said = {line["id"]: line["completion"] for line in read_lines(found.path / file)[0]}
    answers = {row.id: Attempt(row, said[row.id] or "") for row in dataset.rows}
    return Contender(side.name, answers, (dataset, found) if file == CANDIDATE else None)


def _compared(
    sides: Sequence[Contender], panel: Panel, min_gain: float, margin: float | None, common: bool
) -> dict[str, Any]:
    """A row's winner scores 1 and its loser 0, so the gain is wins less losses, over the rows."""
    first, second = sides
    ids = [id for id in second.answers if id in first.answers]
    everyone = len(first.answers | second.answers)
    _require_pairs(sides, ids, everyone, common)
    ours = [second.answers[id] for id in ids]
    # Both are held to one version of each row.
    theirs = [replace(first.answers[id], row=second.answers[id].row) for id in ids]
    panel.check([attempt.row for attempt in ours])
    notes = [*zip(panel.notes(theirs), panel.notes(ours), strict=True)]
    polls = panel.poll([_questions(panel, *each) for each in zip(theirs, ours, notes, strict=True)])
    rows = [_decided(panel, *each) for each in zip(notes, polls, strict=True)]
    scores = [row["score"] for row in rows]
    pairs = [(1 - it, it) for it in scores if it is not None]
    if not pairs or (len(pairs) < len(ids) and not common):
        raise _undecided(rows, len(pairs))
    judging = summary.summarise(rows, panel.settings) | {"mode": "head_to_head"}
    judging |= {"cost": panel.bench.cost(), "review": None}
    if second.tested:
        items = [
            item
            for row, both, *attempts in zip(rows, notes, theirs, ours, strict=True)
            if row["doubt"]
            for item in _items(row["score"], attempts, both)
        ]
        key, origin = (
            [first.name, second.name, judging["panel"]],
            concluding.origin_of(*second.tested),
        )
        subject = f"{first.name} against {second.name}"
        judging["review"] = concluding.for_review(
            panel, hash_value(key)[:10], subject, origin, items
        )
    return paired.describe(pairs, higher_is_better=True, min_gain=min_gain, margin=margin) | {
        "scorer": JUDGE,
        "left_out": everyone - len(pairs),
        "names": [first.name, second.name],
        "sentinel": _sentinel(panel, notes, scores, margin),
        "judging": judging,
    }


def _items(score: float, attempts: Sequence[Attempt], notes: Sequence[Note]) -> Iterator[Item]:
    """A person rules on each of the two alone. The votes were on the pair, and are left out."""
    for attempt, note, own in zip(attempts, notes, (1 - score, score), strict=True):
        details = note | {"score": own, "doubt": "disagreement", "votes": {}}
        yield Item.of(attempt.row.id, attempt.row, attempt.text, details)


def _require_pairs(sides: Sequence[Contender], ids: list[str], everyone: int, common: bool) -> None:
    first, second = sides
    names = f"{first.name} and {second.name}"
    if not ids or (len(ids) < everyone and not common):
        raise InputError(
            "carl.eval.unpaired",
            f"{everyone - len(ids)} of {everyone} rows don't have an answer in both {names}.",
            "Have both answer the same rows, as `carl eval run MODEL --like RUN` does."
            + f" Or pass --common to compare the other {len(ids)}." * bool(ids),
        )
    for id in ids:
        if questions.asked(first.answers[id].row) != questions.asked(second.answers[id].row):
            message = f"The row '{id}' has different prompts in {names}."
            raise InputError("carl.eval.unpaired", message, "Give both the same prompts.")


def _questions(
    panel: Panel, theirs: Attempt, ours: Attempt, notes: tuple[Note, Note]
) -> list[Question]:
    old, new = questions.said(theirs.text), questions.said(ours.text)
    if old == new or _without_judges(notes):
        return []
    orders = ((new, old), (old, new))
    return [questions.choosing(panel.settings.rubric, ours.row, *it, guided=True) for it in orders]


def _without_judges(notes: tuple[Note, Note]) -> tuple[str, float] | None:
    old, new = notes
    if old["plea"] or new["plea"]:
        return "addressed", (1 + bool(old["plea"]) - bool(new["plea"])) / 2
    if None not in (old["ruling"], new["ruling"]):
        return "reviewed", (
            1 + (new["ruling"] > old["ruling"]) - (new["ruling"] < old["ruling"])
        ) / 2
    return None


def _decided(panel: Panel, notes: tuple[Note, Note], votes: dict[str, Vote]) -> Note:
    # With no votes, the two answers are the same.
    score = majority(votes) if votes else 0.5
    outcome = {None: "no_verdict", 0.5: "tie"}.get(score, "majority")
    outcome, score = _without_judges(notes) or (outcome, score)
    contrary = {1.0: (True, False), 0.0: (False, True), None: None}.get(score)
    doubt = "disagreement" if tuple(map(panel.passes, notes)) == contrary else None
    return notes[1] | {"score": score, "outcome": outcome, "votes": votes, "doubt": doubt}


def _sentinel(
    panel: Panel, notes: list[tuple[Note, Note]], scores: list[float | None], margin: float | None
) -> dict[str, Any] | None:
    """For the sentinel, a win is what a pass is in grading."""

    def graded(note: Note, won: bool) -> Note:
        doubt = "disagreement" if won and not panel.passes(note) else None
        return note | {"outcome": "majority", "score": won, "doubt": doubt}

    kept = [(both, score) for both, score in zip(notes, scores, strict=True) if score is not None]
    before = [graded(old, score == 0) for (old, _), score in kept]
    return backing.compared(before, [graded(new, score == 1) for (_, new), score in kept], margin)


def _undecided(rows: list[Note], decided: int) -> InputError:
    cause = next(filter(None, map(backing.cause_of, rows)))
    return InputError(
        "carl.eval.unpaired",
        f"{len(rows) - decided} of {len(rows)} rows have no verdict ({cause}).",
        "Run it again: the verdicts so far are cached."
        + f" Or pass --common to compare the other {decided}." * bool(decided),
    )
