"""A claim, which its agent writes, and requirements, which whoever sets the task writes."""

import re
import shlex
from fnmatch import filter as matching
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    model_validator,
)

from carl.runtime.index import OPERATIONS
from carl.runtime.runs import Status
from carl_core.errors import nearest

Sentinel = Literal["state", "format", "calls", "work", "grader"]
SENTINELS: tuple[Sentinel, ...] = get_args(Sentinel)


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("is not a path")
    return text


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from error
    return text


def _operation(name: str) -> str:
    if not matching(OPERATIONS, name):
        close = nearest(name.replace(" ", "."), OPERATIONS, cutoff=0)
        raise ValueError(f"names no operation; the nearest is {close}")
    return name


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


Place = Annotated[str, AfterValidator(_path)]
Id = Annotated[str, Field(min_length=4, max_length=64)]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True)


class FileClaim(Block):
    path: Place
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None


class RunClaim(Block):
    id: Id
    status: Status | None = None
    steps: NonNegativeInt | None = None
    verdict: Literal["better", "worse", "inconclusive"] | None = None
    passed: bool | None = None
    n: NonNegativeInt | None = None
    baseline: FiniteFloat | None = None
    candidate: FiniteFloat | None = None
    mean: FiniteFloat | None = None
    gain: FiniteFloat | None = None
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"id"})


class TestsClaim(Block):
    step: Id
    passed: NonNegativeInt | None = None


class ResultClaim(Block):
    step: Id
    values: Annotated[dict[str, Any], Field(min_length=1)]


class Claim(Block):
    done: bool
    summary: str = ""
    evidence: list[Id] = Field([], max_length=200)
    files: list[Annotated[FileClaim, _short_for("path")]] = Field([], max_length=200)
    deleted: list[Place] = Field([], max_length=200)
    runs: list[Annotated[RunClaim, _short_for("id")]] = Field([], max_length=200)
    tests: Annotated[TestsClaim, _short_for("step")] | None = None
    results: list[ResultClaim] = Field([], max_length=200)
    output: Any = None

    def references(self) -> list[str]:
        steps = [each.step for each in (*self.results, self.tests) if each]
        return list(dict.fromkeys([*self.evidence, *(run.id for run in self.runs), *steps]))


class Shape(Block):
    format: Literal["json", "jsonl", "yaml", "text"] | None = None
    json_schema: Any = None
    """Inline. The name of a file is replaced by its content when the requirements are set."""
    pattern: Annotated[str, AfterValidator(_regex)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.format == "text" and self.json_schema is not None:
            raise ValueError("has a json_schema, which plain text can't fit")
        return self


class RequiredFile(Shape):
    path: Place


class Call(Block):
    action: Annotated[str, AfterValidator(_operation)]
    arguments: dict[str, Any] = {}


Command = Annotated[
    list[str],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
    Field(min_length=1),
]


class Requirements(Block):
    sentinels: list[Sentinel] = Field(list(SENTINELS), min_length=1)
    files: list[Annotated[RequiredFile, _short_for("path")]] = []
    output: Shape | None = None
    calls: list[Annotated[Call, _short_for("action")]] = []
    verdict: Literal["better", "no_worse"] | None = None
    tests: Command | None = None
    most_skipped: NonNegativeInt | None = None
    protected: list[Place] = []
    editable: list[Place] = []
