"""What a recipe may hold."""

from typing import Annotated, Any, Literal, Self

import regex
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    model_validator,
)

from carl_core.personal import KINDS as KINDS
from carl_core.personal import Kind

VERSION = 1

Part = Literal["all", "prompt", "reply", "system"]
Text = Annotated[str, Field(min_length=1)]
Similarity = Annotated[float, Field(ge=0.3, le=1)]
Columns = dict[str, Text | None]


def _listed(value: Any) -> Any:
    if value == []:
        raise ValueError("should not be empty")
    return [value] if isinstance(value, str) else value


def _compiles(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from error
    return pattern


def _readable(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"is {version}, and this CARL reads only version {VERSION}")
    return version


Listed = BeforeValidator(_listed)
Patterns = Annotated[list[Annotated[Text, AfterValidator(_compiles)]] | None, Listed]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Length(Block):
    min: NonNegativeInt | None = None
    max: NonNegativeInt | None = None
    unit: Literal["characters", "words"] = "characters"
    part: Part = "all"

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs min, max or both")
        if self.max is not None and (self.min or 0) > self.max:
            raise ValueError("has a min above its max")
        return self


class Pattern(Block):
    keep: Patterns = None
    drop: Patterns = None
    ignore_case: bool = False
    part: Part = "all"

    @model_validator(mode="after")
    def _has_a_pattern(self) -> Self:
        if not (self.keep or self.drop):
            raise ValueError("needs keep, drop or both")
        return self


class Language(Block):
    keep: Annotated[list[Text], Listed]
    undecided: Literal["keep", "drop"] = "keep"
    min_confidence: Annotated[float, Field(gt=0, le=1)] = 0.3
    part: Part = "all"


class ExactDedup(Block):
    part: Literal["all", "prompt"] = "all"
    normalise: bool = False


class NearDedup(Block):
    threshold: Similarity
    part: Literal["all", "prompt"] = "all"
    template_rows: Annotated[int, Field(ge=2)] | None = 10


class FuzzyDedup(NearDedup):
    threshold: Similarity = 0.8


class SemanticDedup(NearDedup):
    threshold: Similarity = 0.9
    model: Text = "sentence-transformers/all-MiniLM-L6-v2"
    revision: Text | None = None


class EvalOverlap(Block):
    against: Annotated[list[Text], Listed]
    columns: Columns | None = None
    threshold: Similarity | None = 0.7


class Redact(Block):
    kinds: Annotated[list[Kind], Listed] = list(KINDS)


class Step(Block):
    """Exactly one of these is set."""

    length: Length | None = None
    pattern: Pattern | None = None
    language: Language | None = None
    exact_dedup: ExactDedup | None = None
    fuzzy_dedup: FuzzyDedup | None = None
    semantic_dedup: SemanticDedup | None = None
    eval_overlap: EvalOverlap | None = None
    redact: Redact | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        value = {value: None} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        return {name: {} if given is None else given for name, given in value.items()}

    @model_validator(mode="after")
    def _is_one_step(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("should be one step; start each step with its own '- '")
        return self

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def settings(self) -> Any:
        return getattr(self, self.name)


class Recipe(Block):
    version: Annotated[int, AfterValidator(_readable)]
    input: Text
    columns: Columns = {}
    output: Text
    keep_columns: list[Text] | None = None
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")] | None = None
    steps: Annotated[list[Step], Listed]

    def sources(self) -> list[str]:
        """Every dataset that it reads."""
        overlaps = [step.eval_overlap for step in self.steps if step.eval_overlap]
        return [self.input, *(source for each in overlaps for source in each.against)]

    def models(self) -> list[str]:
        return [step.semantic_dedup.model for step in self.steps if step.semantic_dedup]
