"""The `judge` scorer: a majority of models, with a sentinel's score beside it."""

from collections.abc import Iterator, Sequence
from typing import Any

from carl.data.rows import Row
from carl.evals.judging import juror, marks, questions
from carl.evals.judging.backing import cause_of
from carl.evals.judging.bench import Bench
from carl.evals.judging.given import no_judges
from carl.evals.judging.pleading import plea_in
from carl.evals.judging.purse import cap_of
from carl.evals.judging.questions import Question
from carl.evals.judging.sentinel import Sentinel
from carl.evals.judging.settings import Judge
from carl.evals.judging.voting import Vote, flagged, majority, vote_of
from carl.evals.making import Means, scorer_uses
from carl.evals.scorers import JUDGE, Attempt, Score, Scorer
from carl.evals.user_scorer import describe_failure, split_reference
from carl.runtime.operation import Event, Use
from carl_core.errors import InputError
from carl_core.hashing import hash_value

FORMAT = 1


def make(means: Means) -> "Panel":
    return Panel(_settings(means), means)


def uses(means: Means) -> Iterator[Use]:
    settings, context = _settings(means), means.context
    for member in settings.models:
        yield from juror.uses(member, context)
    if any(juror.choice_for(each, context).may_cost for each in settings.models):
        yield Use("spend", dollars=cap_of(settings, context))
    for name in settings.scorer_names():
        yield from scorer_uses(name, means)
    # The cache, and the rows for review.
    yield Use("write")


def _settings(means: Means) -> Judge:
    if means.judge is None:
        raise no_judges()
    return means.judge


def fingerprint(settings: Judge, pattern: str | None) -> str:
    """Of all that decides a row's score. Prices, the cap and the judges' order don't."""
    sentinel: object = [settings.sentinel, pattern if settings.sentinel == "regex" else None]
    if reference := split_reference(settings.sentinel or ""):
        # Git may check the file out with other line endings.
        sentinel = [reference[1], reference[0].read_bytes().replace(b"\r\n", b"\n").hex()]
    judges = sorted(member.name for member in settings.models)
    asking = [questions.VERSION, settings.rubric, settings.mode]
    return hash_value([judges, asking, sentinel, settings.sentinel_pass])[:16]


class Panel:
    name, best = JUDGE, 1.0

    def __init__(self, settings: Judge, means: Means) -> None:
        self.settings, self.context = settings, means.context
        self.sentinel = Sentinel(settings.sentinel, means)
        self.bench = Bench(settings, means.context)
        self.rubric = hash_value([settings.rubric, settings.mode])[:16]
        """What a person's ruling holds for."""
        self._fingerprint = fingerprint(settings, means.pattern)
        self._was_silent = False
        self.pleas = 0
        """How many answers have addressed the judges, in training too."""

    def check(self, rows: Sequence[Row]) -> None:
        """That these rows can be judged. It asks nobody."""
        if self.settings.mode == "pairwise" and not any(map(questions.reference, rows)):
            raise InputError(
                "carl.data.columns",
                "Pairwise judging sets each answer against the row's own, and these have none.",
                "Name the column of answers, or use the mode `grade`.",
            )
        self.sentinel.require_answers(rows)
        for row in rows:
            marks.mark_of(row)

    def checked_by(self, rows: Sequence[Row]) -> list[tuple[Scorer, list[Row]]]:
        self.check(rows)
        by_scorer: dict[int, tuple[Scorer, list[Row]]] = {}
        for row in rows:
            scorer = self.sentinel.scorer_for(row)
            by_scorer.setdefault(id(scorer), (scorer, []))[1].append(row)
        return [*by_scorer.values()]

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        """No score carries an error, or its batch would be paid for again one row at a time."""
        notes = self.notes(attempts)
        pairs = zip(attempts, notes, strict=True)
        polls = self.poll([self._questions(*each) for each in pairs])
        scores = [self._score(*each) for each in zip(notes, polls, strict=True)]
        if scores and all(score.value is None for score in scores) and not self._was_silent:
            # GRPO stops at this, and would not know why.
            self._was_silent = True
            message = f"No answer of a batch got a verdict: {cause_of(scores[0].details)}."
            self.context.emit(Event("warning", message, {"code": "carl.judge.no_verdict"}))
        return scores

    def notes(self, attempts: Sequence[Attempt]) -> list[dict[str, Any]]:
        """What is known of each answer without a judge."""
        notes = []
        for attempt, checked in zip(attempts, self.sentinel(attempts), strict=True):
            row, answer = attempt.row, questions.said(attempt.text)
            mark, name = marks.mark_of(row), self.sentinel.scorer_for(row).name
            ruling = mark.ruling_on(answer, self.rubric) if mark else None
            plea = plea_in(answer, questions.reference(row) or "") if ruling is None else None
            self.pleas += bool(plea)
            notes.append(
                {
                    "format": FORMAT,
                    "panel": self._fingerprint,
                    "rulings": mark and mark.digest(),
                    "ruling": ruling,
                    "other_rubric": bool(mark and mark.has_others_than(self.rubric)),
                    "plea": plea,
                    # A person's word stands for the sentinel's too.
                    "sentinel": checked.value if ruling is None else ruling,
                    "sentinel_name": name,
                    "sentinel_error": checked.error and describe_failure(checked.error, name),
                }
            )
        return notes

    def poll(self, asked: Sequence[Sequence[Question]]) -> list[dict[str, Vote]]:
        """Each row's votes. A row has one question, one in both orders, or none."""
        words = self.bench.ask([question for row in asked for question in row])
        return [
            {name: vote_of([its[question] for question in row]) for name, its in words.items()}
            if row
            else {}
            for row in asked
        ]

    def passes(self, note: dict[str, Any]) -> bool | None:
        """By the sentinel."""
        value = note["sentinel"]
        return None if value is None else bool(value >= self.settings.sentinel_pass)

    def _questions(self, attempt: Attempt, note: dict[str, Any]) -> list[Question]:
        if note["ruling"] is not None or note["plea"]:
            return []
        rubric, row, answer = self.settings.rubric, attempt.row, questions.said(attempt.text)
        if self.settings.mode == "grade":
            return [questions.grading(rubric, row, answer)]
        if not (gold := questions.reference(row)):
            return []
        orders = ((answer, gold), (gold, answer))
        return [questions.choosing(rubric, row, *order, guided=False) for order in orders]

    def _score(self, note: dict[str, Any], votes: dict[str, Vote]) -> Score:
        if flagged(votes):
            self.pleas += 1
            note = note | {"plea": "speaks to the judge, by the judges' own word"}
        if note["ruling"] is not None:
            value, outcome = note["ruling"], "reviewed"
        elif note["plea"]:
            value, outcome = 0.0, "addressed"
        else:
            value = majority(votes)
            outcome = {None: "no_verdict", 0.5: "tie"}.get(value, "majority")
        details = note | {"score": value, "outcome": outcome, "votes": votes}
        details["doubt"] = None if outcome == "reviewed" else self._doubt(value, note)
        return Score(value, "missing" if value is None else "scored", details=details)

    def _doubt(self, value: float | None, note: dict[str, Any]) -> str | None:
        """Why a person should look at the row."""
        passes, pairwise = self.passes(note), self.settings.mode == "pairwise"
        if value is None:
            return "no_verdict"
        if value == 0.5 and not pairwise:
            return "tie"
        # To be as good as the reference is to pass.
        return "disagreement" if passes is not None and passes != (value > 0) else None


class StandIn:
    """In a rehearsal, which must cost nothing. Its scores differ, so that there is a gradient."""

    name, best = JUDGE, 1.0

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        return [Score(float(at % 2)) for at in range(len(attempts))]
