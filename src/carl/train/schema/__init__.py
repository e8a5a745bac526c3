"""What carl.yaml may hold. A key left as None gets its value from the data, in `plan`.

`make docs` writes docs/configuration.md from the keys' docstrings, so their links start at docs/.
Where None stands for a value that is worked out, a line that begins `Default:` says which.
"""

from typing import Any

from pydantic import Field, model_validator

from carl.train.schema.blocks import Block, ProperShare, Text, absent
from carl.train.schema.controls import Coherence, Controls
from carl.train.schema.data import Columns, Data, Mix, Preprocessing
from carl.train.schema.evaluation import Eval, Hypothesis, Retain
from carl.train.schema.model import Lora, Model
from carl.train.schema.training import Stage, Training

__all__ = [
    "Block",
    "Coherence",
    "Columns",
    "Config",
    "Controls",
    "Data",
    "Eval",
    "Hypothesis",
    "Lora",
    "Mix",
    "Model",
    "Preprocessing",
    "ProperShare",
    "Retain",
    "Stage",
    "Training",
]


class Config(Block):
    name: Text | None = None
    """What the run is called.
    Default: the training file's name."""
    model: Model
    """What is trained."""
    data: Data
    """[Data](data.md) has the formats and how rows are held out."""
    preprocessing: Preprocessing = Field(default_factory=Preprocessing)
    """How rows become tokens."""
    training: Training = Field(default_factory=Training)
    """[Training](training.md) explains the methods. [`carl optimize`](optimize.md) measures
    which `token_budget`, `threads`, `compile`, `gradient_checkpointing` and `model.dtype` are
    faster on your machine."""
    eval: Eval = Field(default_factory=Eval)
    """[Evaluation](evaluation.md) explains the scorers and the gate."""
    hypothesis: Hypothesis | None = Field(default=None, exclude_if=absent)
    """Optional. [`carl hypothesize`](hypotheses.md) writes it, and training ignores it."""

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
