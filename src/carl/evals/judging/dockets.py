"""The rows of one judged scoring that wait for a person, and the answers given so far."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from carl.data.rows import Row
from carl.evals.judging import questions
from carl.runtime import registry
from carl.runtime.operation import Context
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import runs_folder
from carl.runtime.runs import now
from carl_core.errors import InputError, too_new
from carl_core.files import locked, write_json, write_text
from carl_core.hashing import hash_value

FORMAT = 1
Ruling = Literal["pass", "fail", "tie", "drop"]


class Item(BaseModel):
    """One answer to one row. It doesn't say which model gave it, so that the review is blind."""

    id: str
    row: str
    """Its id; or, in a file of completions, its place."""
    line: int
    question: str
    reference: str | None
    completion: str
    doubt: str
    score: float | None
    sentinel: float | None
    sentinel_name: str
    plea: str | None
    votes: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, key: str, row: Row, completion: str, details: dict[str, Any]) -> "Item":
        answer = questions.said(completion)
        texts = {"question": questions.asked(row), "reference": row.gold, "completion": answer}
        # With a letter in front, so that no spreadsheet takes it for a number.
        place = {"id": f"r{hash_value([key, answer])[:11]}", "row": key, "line": row.line}
        return cls.model_validate({**details, **place, **texts})


class Answer(BaseModel):
    ruling: Ruling | None = None
    reference: str | None = None
    """In place of the row's own answer."""
    by: str


class Origin(BaseModel):
    """Where the rows were read."""

    source: str
    columns: dict[str, str | None]
    root: str
    """The hash of the first version of the set."""
    version: int = 1
    ids: list[str] | None = None
    """Of the set's rows. None for a file of completions, all of which is the set."""
    sha256: str | None = None
    """Of a file of completions."""
    is_split: bool = False
    """The file's other rows were trained on."""


class Docket(BaseModel):
    format: int = FORMAT
    id: str
    subject: str
    filed_at: str = ""
    origin: Origin
    rubric: str
    rubric_hash: str
    mode: str
    items: list[Item]
    answers: dict[str, Answer] = {}
    versions: list[dict[str, Any]] = []

    @property
    def open(self) -> list[Item]:
        dropped = {it.row for it in self.items if self._ruling(it) == "drop"}
        return [it for it in self.items if it.id not in self.answers and it.row not in dropped]

    def take(self, given: Mapping[str, Answer]) -> None:
        """An answer replaces only its own kind: a ruling leaves a correction, and the reverse."""
        rows = {it.id: it.row for it in self.items}
        corrected = {rows[id] for id, answer in given.items() if answer.reference}
        for id, earlier in self.answers.items():
            # A row has one reference, whichever of its answers it was typed at.
            if rows[id] in corrected:
                earlier.reference = None
        for id, answer in given.items():
            earlier = self.answers.get(id, answer)
            kept = None if earlier.ruling == "drop" else earlier.ruling
            ruling, reference = answer.ruling or kept, answer.reference or earlier.reference
            self.answers[id] = Answer(ruling=ruling, reference=reference, by=answer.by)

    def _ruling(self, item: Item) -> Ruling | None:
        return self.answers[item.id].ruling if item.id in self.answers else None


def folder(cwd: Path) -> Path:
    return runs_folder(cwd).with_name("reviews")


def file(docket: Docket, cwd: Path) -> dict[str, Any]:
    """Scoring the same rows again keeps the answers. Returns what a result says of it."""
    (place := folder(cwd)).mkdir(parents=True, exist_ok=True)
    with locked(place):
        write_text(place / ".gitignore", "*\n")
        if (path := place / f"{docket.id}.json").exists():
            earlier = load(path)
            docket.answers, docket.versions = earlier.answers, earlier.versions
            docket.items += [it for it in earlier.items if it.id in earlier.answers]
        docket.items, docket.filed_at = distinct(docket.items), now()
        save(docket, path)
    return {"id": docket.id, "rows": len(docket.open)}


def distinct(items: Iterable[Item]) -> list[Item]:
    return sorted({it.id: it for it in items}.values(), key=lambda it: (it.line, it.id))


def save(docket: Docket, path: Path) -> None:
    write_json(path, docket.model_dump())


def load(path: Path) -> Docket:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise too_new(path, stored["format"], FORMAT)
        return Docket.model_validate(stored)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(
            "carl.review.unreadable",
            f"{path} is damaged.",
            "Delete it, and score the rows again. The judges' verdicts are cached.",
        ) from error


def find(reference: str, context: Context) -> Path:
    """By its id, which for a run is the run's. `last` is the one that was written last."""
    paths = [*folder(context.cwd).glob("*.json")]
    if reference == "last" and paths:
        return max(paths, key=lambda path: path.stat().st_mtime_ns)
    matches = [path for path in paths if reference and path.stem.startswith(reference)]
    if len(matches) == 1:
        return matches[0]
    refuse_several("carl.review.ambiguous", reference, sorted(path.stem for path in matches))
    known = registry.known_runs(context.cwd, everywhere=False)
    runs = [run.id for run in known if reference and run.id.startswith(reference)]
    cause = f"Nothing that was judged here has the id '{reference}'."
    if reference == "last" or runs:
        cause = f"No judge has scored {f'run {runs[0]}' if runs else 'anything here'}."
    hint = "Score with `scorer: judge` or --judge first. Its result gives the id to review."
    raise InputError("carl.review.not_found", cause, hint)
