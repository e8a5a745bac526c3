"""The `eval` and `hypothesis` blocks."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from carl.evals.judging.settings import Judge
from carl.evals.scorers import LIKELIHOODS, OF_TEXT
from carl.train.schema.blocks import Block, Share, Text, absent, scorer_among
from carl.train.schema.data import Columns


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from error
    return pattern


ScorerName = Annotated[str, scorer_among(*OF_TEXT, *LIKELIHOODS)]
Pattern = Annotated[str, AfterValidator(_compiles)]


class Retain(Block):
    data: Text
    """A file, a folder or a Hub dataset."""
    columns: Columns | None = None
    """Its column names.
    Default: `data.columns` if it has those, else detected."""
    scorer: ScorerName | None = None
    """What scores these rows.
    Default: the one that suits them, else `eval.scorer`."""
    pattern: Pattern | None = None
    """For the `regex` scorer.
    Default: `eval.pattern`."""
    system_prompt: str | None = None
    """Given with these rows.
    Default: `preprocessing.system_prompt`."""
    margin: NonNegativeFloat | None = None
    """How far below zero the low end may be.
    Default: `eval.margin` if the scorer is the same; else 0.02, or 2% of a loss."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply.
    Default: fits its replies for `exact` and the likelihood scorers, else at least 256."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"data": value} if isinstance(value, str) else value


class Eval(Block):
    scorer: ScorerName | None = None
    """Any of [the scorers](evaluation.md#scorers).
    Default: GRPO's environment if it has one, or `code` if that is a reward; else `numeric` for
    numbers, `exact` for short labels, else GRPO's first reward, `preference` for DPO, KTO or
    ORPO on pairs, or `loss`."""
    gate: Literal["none", "metric", "crystallization"] | None = None
    """What the run must show to pass. `none` with no `data.eval` or `retain` skips evaluation.
    Default: the comparison is shown, and needn't be `better`."""
    min_gain: NonNegativeFloat = 0
    """What the interval's low end must exceed, on the scorer's scale: 0.05 is five points."""
    margin: NonNegativeFloat | None = None
    """How far below zero the low end may be for `no_worse`.
    Default: 0.02, or 2% of a loss."""
    retain: Retain | None = None
    """Rows on which the model [must be no worse](evaluation.md#keeping-old-skills)."""
    pattern: Pattern | None = None
    """For the `regex` scorer."""
    max_new_tokens: PositiveInt | None = None
    """A limit that cuts the starting model short fakes a gain, so cut replies are reported.
    Default: fits the replies for `exact` and the likelihood scorers, else at least 256; never
    under the last stage's."""
    discontinuity: tuple[Share, Share] = (0.3, 0.7)
    """The band of the `crystallization` gate: its low end, then its high end."""
    judge: Judge | None = Field(default=None, exclude_if=absent)
    """For the `judge` scorer or reward. See [judges](judges.md#settings)."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.discontinuity[0] > self.discontinuity[1]:
            raise ValueError("has a discontinuity band whose low end is above its high end")
        return self

    def retain_margin(self, *, same_scorer: bool) -> float | None:
        """A margin is on its scorer's scale, so another scorer doesn't inherit `margin`."""
        if not self.retain:
            return None
        return self.margin if self.retain.margin is None and same_scorer else self.retain.margin


class Hypothesis(Block):
    """What the run is meant to show. Training doesn't read it."""

    statement: Text
    """The idea, in words."""
    metric: Literal["score", "gain", "lift"]
    """What is [predicted](hypotheses.md#predictions)."""
    predicted: float
    """On the scorer's scale."""
    predicted_by: Literal["person", "agent", "model", "rules"] = "person"
    """`model` is the chat model."""
    reason: str | None = None
    """Why it was proposed."""
    was: dict[str, str | None] = Field(default_factory=dict)
    """Each changed key, with its earlier value. This finds the run that a `gain` is measured
    against."""
