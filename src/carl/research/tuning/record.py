"""trials.jsonl: all that a search has done, a line at a time. Resuming replays it."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from carl_core.errors import CarlError
from carl_core.files import append_line, read_lines

FORMAT = 1
FILE = "trials.jsonl"


class Heading(BaseModel):
    kind: Literal["search"] = "search"
    format: int = FORMAT
    config: dict[str, Any]
    space: dict[str, str]
    seed: int


class Trial(BaseModel):
    """Written when it is proposed, and again when it ends. Number 0 is the starting config."""

    kind: Literal["trial"] = "trial"
    number: int
    source: Literal["start", "cma", "model"]
    values: dict[str, Any]
    replaced: dict[str, Any] | None = None
    """What CMA-ES proposed, where the model's values ran."""
    reason: str | None = None
    fallback: str | None = None
    """Why the model's turn went to CMA-ES."""
    status: Literal["running", "completed", "pruned", "failed"] = "running"
    curve: dict[int, float] = {}
    """Dev scores, by how many thirds of a stage had been trained."""
    score: float | None = None
    failure: dict[str, str] | None = None
    seconds: float = 0


class Call(BaseModel):
    """Written before a call at the most that it may cost, and after it at what it did."""

    kind: Literal["call"] = "call"
    number: int
    charge: dict[str, Any]


class Confirming(BaseModel):
    kind: Literal["run"] = "run"
    trial: int
    seed: int
    run_id: str


class Look(BaseModel):
    """A verdict that was sought from the test rows."""

    kind: Literal["look"] = "look"
    trial: int
    seeds: list[int]


class Written(BaseModel):
    kind: Literal["written"] = "written"
    sha256: str


Line = Heading | Trial | Call | Confirming | Look | Written
Kind = TypeVar("Kind", bound=Line)
_LINES: TypeAdapter[list[Line]] = TypeAdapter(list[Annotated[Line, Field(discriminator="kind")]])


class Record:
    """Only the process that holds the folder's lock may open it."""

    def __init__(self, folder: Path, heading: Heading) -> None:
        self.folder, self._file = folder, folder / FILE
        self._lines = self._read()
        if not self._lines:
            self.add(heading)

    def add(self, line: Line) -> None:
        append_line(self._file, line.model_dump(mode="json"))
        self._lines.append(line)

    def all(self, kind: type[Kind]) -> list[Kind]:
        return [line for line in self._lines if isinstance(line, kind)]

    @property
    def trials(self) -> list[Trial]:
        return [*{each.number: each for each in self.all(Trial)}.values()]

    @property
    def charges(self) -> list[dict[str, Any]]:
        return [*{each.number: each.charge for each in self.all(Call)}.values()]

    def _read(self) -> list[Line]:
        try:
            stored, end = read_lines(self._file)
            if stored and (version := stored[0]["format"]) > FORMAT:
                message = f"{self._file} has format {version}, and this CARL knows up to {FORMAT}."
                raise CarlError("carl.format.too_new", message, "Upgrade CARL.")
            lines = _LINES.validate_python(stored)
            numbers = [*dict.fromkeys(each.number for each in lines if isinstance(each, Trial))]
            if numbers != [*range(len(numbers))]:
                raise ValueError("trials are missing")
        except (ValueError, KeyError, TypeError) as error:
            raise CarlError(
                "carl.tune.unreadable",
                f"{self._file} is damaged.",
                "Restore it from a backup, or move its folder away to start the search again.",
            ) from error
        if self._file.exists():
            # A kill may have left half a line.
            os.truncate(self._file, end)
        return lines
