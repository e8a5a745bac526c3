"""What carl.yaml may hold. A key left as None gets its value from the data, in `plan`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from carl.evals.judging.settings import Judge
from carl.evals.scorers import LIKELIHOODS, OF_TEXT
from carl.evals.user_scorer import split_reference

DEFAULT_PATIENCE = 3


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _scorer_among(*names: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names and not split_reference(name):
            raise ValueError(f"should be {', '.join(names)} or file.py:function, not '{name}'")
        return name

    return AfterValidator(check)


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from error
    return pattern


def _patience(value: Any) -> Any:
    words = {"true": DEFAULT_PATIENCE, "false": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _four_bit(value: Any) -> Any:
    words = dict.fromkeys(("4", "4-bit", "nf4", "true"), "4bit") | {"false": None, "none": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _targets(value: Any) -> Any:
    return None if value == "all-linear" else _listed(value)


Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(gt=0, lt=1)]
Reward = Annotated[str, _scorer_among(*OF_TEXT)]
ScorerName = Annotated[str, _scorer_among(*OF_TEXT, *LIKELIHOODS)]
Pattern = Annotated[str, AfterValidator(_compiles)]
Tracker = Literal["trackio", "tensorboard", "wandb"]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Lora(Block):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    targets: Annotated[list[Text] | None, BeforeValidator(_targets)] = None


class Model(Block):
    base: Text
    revision: Text | None = None
    start_adapter: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Annotated[Literal["4bit"] | None, BeforeValidator(_four_bit)] = None
    lora: Lora | None = Field(default_factory=Lora)

    @model_validator(mode="after")
    def _packed_weights_are_frozen(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("has quantize with lora: null, but 4-bit weights can't be trained")
        return self


class Columns(Block):
    prompt: Text | None = None
    input: Text | None = None
    completion: Text | None = None
    answer: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    messages: Text | None = None
    system: Text | None = None
    tools: Text | None = None
    text: Text | None = None

    @model_serializer
    def _given(self) -> dict[str, str | None]:
        """Null says that the file has no such part, which is not the same as not saying."""
        return {part: name for part, name in self if part in self.model_fields_set}


def _absent(value: Any) -> bool:
    """Such a key is left out, so that the config of a run without it is the same to the byte."""
    return value is None


class Mix(Block):
    data: Text
    share: ProperShare | None = None
    columns: Columns | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"data": value} if isinstance(value, str) else value


class Data(Block):
    train: Text
    eval: Text | None = None
    eval_ids: Text | None = Field(default=None, exclude_if=_absent)
    dev: Text | None = None
    columns: Columns = Field(default_factory=Columns)
    eval_columns: Columns | None = None
    eval_fraction: ProperShare = 0.2
    dev_fraction: ProperShare = 0.1
    train_fraction: float | None = Field(default=None, gt=0, le=1, exclude_if=_absent)
    mix: Mix | None = Field(default=None, exclude_if=_absent)

    @model_validator(mode="after")
    def _ids_are_of_a_file(self) -> Self:
        if self.eval_ids and not self.eval:
            raise ValueError("has eval_ids but no eval; name the file that holds those rows")
        return self


class Preprocessing(Block):
    system_prompt: str | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    overlong: Literal["drop", "truncate"] = "drop"
    dedup: Literal["exact", "none"] = "exact"
    chat_template: Literal["auto", "model", "plain"] = "auto"


class Coherence(Block):
    kind: Literal["none", "static", "phase_adaptive", "eml"] = "none"
    weight: NonNegativeFloat = 0.1
    diversity: NonNegativeFloat = 0.05
    starts: Literal["on_reward", "on_crystallization"] = "on_reward"
    ramp_steps: PositiveInt = 10
    liquid_from: Share = 0.3
    crystalline_from: Share = 0.7
    resonant: Text | None = Field(default=None, exclude_if=_absent)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        # Someone who writes a block of settings wants the reward on.
        if isinstance(value, dict) and value:
            return {"kind": "eml" if value.get("resonant") else "static", **value}
        return {"kind": value or "none"} if isinstance(value, str | None) else value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.liquid_from > self.crystalline_from:
            raise ValueError("has liquid_from above crystalline_from")
        return self


class Controls(Block):
    """The keys of `training` that a stage may override."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    learning_rate: NonNegativeFloat | None = None
    warmup: NonNegativeFloat = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    max_grad_norm: NonNegativeFloat | None = 1.0
    weight_decay: NonNegativeFloat = 0
    eval_every: PositiveInt | None = None
    save_every: PositiveInt | None = None
    keep_best: bool = False
    early_stopping: Annotated[PositiveInt | None, BeforeValidator(_patience)] = None
    seed: NonNegativeInt = 0

    beta: PositiveFloat | None = None

    group_size: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: PositiveInt | None = None
    temperature: PositiveFloat = 1.0
    rewards: Annotated[list[Reward] | None, BeforeValidator(_listed)] = None
    reward_weights: list[float] | None = None
    best_reward: float | None = None
    kl: NonNegativeFloat = 0
    scale_rewards: bool = False
    clip: ProperShare | None = None
    iterations: PositiveInt = 1
    coherence: Coherence = Field(default_factory=Coherence)
    trap_patience: PositiveInt | None = 10

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("has both steps and epochs; keep one")
        return self


class Stage(Controls):
    method: Literal["sft", "dpo", "kto", "orpo", "grpo"]
    data: Text | None = None
    columns: Columns | None = None


class Training(Controls):
    method: Literal["sft", "dpo", "kto", "orpo", "grpo", "cascade"] | None = None
    stages: Annotated[list[Stage] | None, Field(min_length=1)] = None
    backend: Text = "native"
    backend_options: dict[str, Any] | None = Field(default=None, exclude_if=_absent)
    processes: int | None = Field(default=None, ge=1, le=1024, exclude_if=_absent)
    strategy: Literal["ddp", "fsdp"] | None = Field(default=None, exclude_if=_absent)
    max_usd: float | None = Field(default=None, gt=0, lt=1e9, exclude_if=_absent)
    max_minutes: int | None = Field(default=None, ge=1, le=1_000_000, exclude_if=_absent)
    engine: Literal["auto", "plain"] = "auto"
    attention: Literal["flex", "blocks"] | None = Field(default=None, exclude_if=_absent)
    token_budget: Annotated[int, Field(ge=16)] | None = None
    threads: int | None = Field(default=None, ge=1, le=1024, exclude_if=_absent)
    compile: bool | None = Field(default=None, exclude_if=_absent)
    gradient_checkpointing: bool | None = Field(default=None, exclude_if=_absent)
    log_to: Annotated[list[Tracker] | None, BeforeValidator(_listed)] = Field(
        default=None, exclude_if=_absent
    )


class Retain(Block):
    data: Text
    columns: Columns | None = None
    scorer: ScorerName | None = None
    pattern: Pattern | None = None
    system_prompt: str | None = None
    margin: NonNegativeFloat | None = None
    max_new_tokens: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"data": value} if isinstance(value, str) else value


class Eval(Block):
    scorer: ScorerName | None = None
    gate: Literal["none", "metric", "crystallization"] | None = None
    min_gain: NonNegativeFloat = 0
    margin: NonNegativeFloat | None = None
    retain: Retain | None = None
    pattern: Pattern | None = None
    max_new_tokens: PositiveInt | None = None
    discontinuity: tuple[Share, Share] = (0.3, 0.7)
    judge: Judge | None = Field(default=None, exclude_if=_absent)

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
    metric: Literal["score", "gain", "lift"]
    predicted: float
    predicted_by: Literal["person", "agent", "model", "rules"] = "person"
    reason: str | None = None
    was: dict[str, str | None] = Field(default_factory=dict)


class Config(Block):
    name: Text | None = None
    model: Model
    data: Data
    preprocessing: Preprocessing = Field(default_factory=Preprocessing)
    training: Training = Field(default_factory=Training)
    eval: Eval = Field(default_factory=Eval)
    hypothesis: Hypothesis | None = Field(default=None, exclude_if=_absent)

    @model_validator(mode="before")
    @classmethod
    def _empty_blocks(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        blocks = cls.model_fields.keys() - {"name", "hypothesis"}
        return value | {name: {} for name in blocks if value.get(name) is None}

    def scorer_names(self) -> list[str]:
        blocks = [self.training, *(self.training.stages or [])]
        names = [*(name for block in blocks for name in block.rewards or []), self.eval.scorer]
        names += [self.eval.retain.scorer] if self.eval.retain else []
        names += self.eval.judge.scorer_names() if self.eval.judge else []
        return list(dict.fromkeys(filter(None, names)))

    def sources(self) -> list[str]:
        """Every model and dataset that it names."""
        named = [self.model.base, self.model.start_adapter]
        named += [self.data.train, self.data.eval, self.data.eval_ids, self.data.dev]
        blocks = [self.data.mix, *(self.training.stages or []), self.eval.retain]
        named += [block.data for block in blocks if block]
        return [name for name in named if name]
