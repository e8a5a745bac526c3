"""The `training` block."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from carl.train.schema.blocks import Text, absent, listed
from carl.train.schema.controls import Controls
from carl.train.schema.data import Columns

Tracker = Literal["trackio", "tensorboard", "wandb"]


class Stage(Controls):
    method: Literal["sft", "dpo", "kto", "orpo", "grpo"]
    """What this stage trains with."""
    data: Text | None = None
    """[Rows of its own](training.md#cascades).
    Default: `data.train`."""
    columns: Columns | None = None
    """Of its own rows.
    Default: `data.columns` if they have those, else detected."""


class Training(Controls):
    method: Literal["sft", "dpo", "kto", "orpo", "grpo", "cascade"] | None = None
    """`stages` implies `cascade`. [`kto` and `orpo`](backends/trl.md#kto) need the trl backend.
    `--method` sets it.
    Default: `dpo` for pairs, `sft` if rows have replies, else `grpo`."""
    stages: Annotated[list[Stage] | None, Field(min_length=1)] = None
    """Trained one after another, on the same weights. Each may also override any key in the next
    two tables.
    Default: in a cascade: SFT, then GRPO (for pairs, DPO)."""
    backend: Text = "native"
    """[Another trainer](backends.md). `--backend` sets it."""
    backend_options: dict[str, Any] | None = Field(default=None, exclude_if=absent)
    """That trainer's [own keys](backends.md)."""
    processes: int | None = Field(default=None, ge=1, le=1024, exclude_if=absent)
    """How many [devices](devices.md) train. `--processes` sets it.
    Default: 1."""
    strategy: Literal["ddp", "fsdp"] | None = Field(default=None, exclude_if=absent)
    """With several: `ddp` copies the model to each, and `fsdp` splits it among them.
    `--strategy` sets it.
    Default: `ddp`."""
    max_usd: float | None = Field(default=None, gt=0, lt=1e9, exclude_if=absent)
    """The most that [a paid run](paid-compute.md#the-limit) may cost, over all its resumes. Such
    a run needs one. `--max-usd` sets it."""
    max_minutes: int | None = Field(default=None, ge=1, le=1_000_000, exclude_if=absent)
    """With `--compute`: when the job is stopped. `--max-minutes` sets it.
    Default: on a paid machine, as long as `max_usd` lasts."""
    engine: Literal["auto", "plain"] = "auto"
    """`plain` computes each row alone. See [the engine](engine.md)."""
    attention: Literal["flex", "blocks"] | None = Field(default=None, exclude_if=absent)
    """How the engine attends within a tree [on CUDA](engine.md#on-cuda).
    Default: `blocks`."""
    token_budget: Annotated[int, Field(ge=16)] | None = None
    """Tokens in one forward pass. Lower it to save memory; gradients stay the same.
    Default: from the model's size and free memory."""
    threads: int | None = Field(default=None, ge=1, le=1024, exclude_if=absent)
    """CPU threads, for this run alone. More than there are cores gets a warning.
    Default: torch's choice."""
    compile: bool | None = Field(default=None, exclude_if=absent)
    """[Compile the layers](engine.md#compiling-and-checkpointing) before the first step. It
    needs a C++ compiler, and on a GPU Triton.
    Default: `false`."""
    gradient_checkpointing: bool | None = Field(default=None, exclude_if=absent)
    """Compute each layer again in the backward pass: less memory, more time, the same gradients.
    Default: `false`."""
    log_to: Annotated[list[Tracker] | None, BeforeValidator(listed)] = Field(
        default=None, exclude_if=absent
    )
    """[Trackers](observe.md#trackers); each is an extra."""
