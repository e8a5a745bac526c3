"""The keys of `training` that a stage may override."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from carl.evals.scorers import OF_TEXT
from carl.train.schema.blocks import Block, ProperShare, Share, Text, absent, listed, scorer_among

DEFAULT_PATIENCE = 3


def _patience(value: Any) -> Any:
    words = {"true": DEFAULT_PATIENCE, "false": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


Patience = Annotated[PositiveInt | None, BeforeValidator(_patience, PositiveInt | bool | None)]
Reward = Annotated[str, scorer_among(*OF_TEXT)]


class Coherence(Block):
    kind: Literal["none", "static", "phase_adaptive", "eml"] = "none"
    """How a completion's coherence is scored. A block with other keys and no `kind` is `static`,
    or `eml` if it names a `resonant`."""
    weight: NonNegativeFloat = 0.1
    """The weight of coherence in the bonus."""
    diversity: NonNegativeFloat = 0.05
    """The weight of diversity in the bonus."""
    starts: Literal["on_reward", "on_crystallization"] = "on_reward"
    """What starts the ramp."""
    ramp_steps: PositiveInt = 10
    """Steps over which the bonus rises to its full size."""
    liquid_from: Share = 0.3
    """The mean R at which the liquid phase begins."""
    crystalline_from: Share = 0.7
    """The same for the crystalline phase. It can't be under `liquid_from`."""
    resonant: Text | None = Field(default=None, exclude_if=absent)
    """For `eml`: the [fitted head](resonants.md).
    Default: the newest."""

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
    """Optimiser steps. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over the rows.
    Default: 1, unless `steps` is set."""
    batch_size: PositiveInt | None = None
    """Rows (for GRPO, prompts) in an optimiser step.
    Default: 8; GRPO 4."""
    learning_rate: NonNegativeFloat | None = None
    """For AdamW, which starts afresh in each stage.
    Default: LoRA: SFT 2e-4 (1e-3 under 500 rows), ORPO 2e-4, the others 5e-5. All weights: 2e-5,
    8e-6 and 1e-6."""
    warmup: NonNegativeFloat = 0
    """Steps; or, under 1, a share of the steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` decay toward zero."""
    max_grad_norm: NonNegativeFloat | None = 1.0
    """0 or `null` turns clipping off."""
    weight_decay: NonNegativeFloat = 0
    """On matrices only."""
    eval_every: PositiveInt | None = None
    """Steps between validations on the dev rows.
    Default: a tenth of the steps if `keep_best` or `early_stopping` is set, else never."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints.
    Default: about once a minute."""
    keep_best: bool = False
    """End the stage on its best validated weights, which may be those it began with."""
    early_stopping: Patience = None
    """End the stage after this many validations with no improvement; `true` is 3."""
    seed: NonNegativeInt = 0
    """Of the order of rows, sampling and new weights. The held-out rows don't depend on it."""

    beta: PositiveFloat | None = None
    """For [DPO](training.md#dpo) and KTO: higher stays closer to the weights that the stage
    began with. For [ORPO](backends/trl.md#orpo): the weight of its odds term.
    Default: 0.1."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions for each prompt."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion.
    Default: fits the replies if there is an SFT or ORPO stage, or the only reward is `exact`;
    otherwise, and in an environment, at least 256."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of the distribution that is trained."""
    rewards: Annotated[list[Reward] | None, BeforeValidator(listed)] = None
    """[Scorer names](evaluation.md#scorers), `file.py:function`, or [an
    environment](environments.md). They are summed.
    Default: the eval scorer; under `log_loss`, or for a stage with its own `data`, the one that
    suits the rows."""
    reward_weights: list[float] | None = None
    """One for each reward.
    Default: all 1."""
    best_reward: float | None = None
    """The highest possible reward, for detecting the [coherence
    trap](coherence.md#the-coherence-trap).
    Default: a built-in scorer's top score; for your own function the highest seen, gold replies
    included."""
    kl: NonNegativeFloat = 0
    """Weight of the KL penalty toward the weights that the stage began with."""
    scale_rewards: bool = False
    """Divide advantages by their group's standard deviation."""
    clip: ProperShare | None = None
    """PPO's bound on the probability ratio.
    Default: off; 0.2 if `iterations` is over 1."""
    iterations: PositiveInt = 1
    """Optimiser updates on each batch of samples."""
    coherence: Coherence = Field(default_factory=Coherence)
    """A [bonus for coherence](coherence.md#as-a-reward)."""
    trap_patience: PositiveInt | None = 10
    """Steps in the trap before the stage stops; `null` never stops."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("has both steps and epochs; keep one")
        return self
