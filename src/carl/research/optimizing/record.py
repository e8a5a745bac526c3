"""record.json: all that a search has measured and decided. Resuming goes on from it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat

from carl_core.errors import CarlError, too_new
from carl_core.files import write_json

FORMAT = 1
FILE = "record.json"

Decision = Literal["kept", "not_faster", "worse", "unproven", "unavailable", "skipped", "not_tried"]


class StageProfile(BaseModel):
    method: str
    steps: int
    step_seconds: float
    step_tokens: int
    """Computed in a step on the longest rows."""
    shares: dict[str, float]


class Profile(BaseModel):
    device: str
    dtype: str
    token_budget: int
    fitting_token_budget: int
    threads: int
    cores: int
    compile_seconds: float
    train_seconds: float
    stages: list[StageProfile]


class Timing(BaseModel):
    """Each pair is seconds without the change, and with it."""

    compiling: tuple[float, float] = (0, 0)
    warm_up: tuple[float, float] | None = None
    rounds: list[tuple[PositiveFloat, PositiveFloat]] = []
    """What all of the run's steps would take, if they went as this round's did."""


class Attempt(BaseModel):
    timing: Timing = Timing()
    at_work: bool = False
    """If a new process finds this set, the last one was killed."""
    killed_at: list[int] = []
    decision: Decision | None = None
    reason: str = ""
    code: str | None = None
    speed: dict[str, Any] | None = None
    quality: dict[str, Any] | None = None


class Trained(BaseModel):
    scores: dict[str, list[float | None]]
    """By measure, one for each dev row."""
    fingerprint: str
    """Of the trained weights, and of the precision that they are run in."""
    train_seconds: float


class Record(BaseModel):
    format: int = FORMAT
    profile: Profile | None = None
    attempts: dict[str, Attempt] = {}
    trained: dict[str, Trained] = {}
    """By the name of the run's folder."""

    @classmethod
    def read(cls, folder: Path) -> "Record":
        if not (file := folder / FILE).exists():
            return cls()
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                raise too_new(file, stored["format"], FORMAT)
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            hint = "Pass --fresh to measure everything again."
            raise CarlError("carl.optimize.unreadable", f"{file} is damaged.", hint) from error

    def write(self, folder: Path) -> None:
        """Only the process that holds the folder's lock may."""
        write_json(folder / FILE, self.model_dump(mode="json"))
