"""The `model` block."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from carl.train.schema.blocks import Block, Text, listed


def _four_bit(value: Any) -> Any:
    words = dict.fromkeys(("4", "4-bit", "nf4", "true"), "4bit") | {"false": None, "none": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _targets(value: Any) -> Any:
    return None if value == "all-linear" else listed(value)


class Lora(Block):
    rank: PositiveInt = 16
    """The rank of each update."""
    alpha: PositiveFloat | None = None
    """An update is scaled by `alpha` / `rank`.
    Default: twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """In SFT only: the other methods compare passes, which must then be alike."""
    targets: Annotated[list[Text] | None, BeforeValidator(_targets)] = None
    """Layer names. `experts` adapts the [experts of a MoE
    model](foundry.md#adapters-on-experts).
    Default: every linear layer of attention and the MLP."""


class Model(Block):
    base: Text
    """A Hub id or a folder. `--model` sets it."""
    revision: Text | None = None
    """A Hub branch, tag or commit."""
    start_adapter: Text | None = None
    """A LoRA adapter to go on from, with its own settings and chat format. It is also the
    baseline. With `lora: null` it is merged in first."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it. Trained weights are always kept in float32."""
    quantize: Annotated[Literal["4bit"] | None, BeforeValidator(_four_bit)] = None
    """Holds the base in [4 bits](training.md#4-bit-lora). It needs `lora`."""
    lora: Lora | None = Field(default_factory=Lora)
    """`null` trains all weights.
    Default: on."""

    @model_validator(mode="after")
    def _packed_weights_are_frozen(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("has quantize with lora: null, but 4-bit weights can't be trained")
        return self
