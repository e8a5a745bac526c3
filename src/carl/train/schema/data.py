"""The `data` and `preprocessing` blocks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from carl.train.schema.blocks import Block, ProperShare, Text, absent


class Columns(Block):
    prompt: Text | None = None
    """The user's text, or a list of messages."""
    input: Text | None = None
    """Added to the prompt after a blank line."""
    completion: Text | None = None
    """The reply to train on."""
    answer: Text | None = None
    """What scorers check. With no `completion` it is also the reply."""
    chosen: Text | None = None
    """The better side of a pair."""
    rejected: Text | None = None
    """The worse side."""
    messages: Text | None = None
    """A conversation."""
    system: Text | None = None
    """The system message, if the row has none."""
    tools: Text | None = None
    """JSON schemas, for the model's chat template."""
    text: Text | None = None
    """A plain document, trained on whole."""

    @model_serializer
    def _given(self) -> dict[str, str | None]:
        """Null says that the file has no such part, which is not the same as not saying."""
        return {part: name for part, name in self if part in self.model_fields_set}


class Mix(Block):
    data: Text
    """A file, a folder or a Hub dataset."""
    share: ProperShare | None = None
    """How much of the result these rows make.
    Default: all of them are used."""
    columns: Columns | None = None
    """Its column names.
    Default: `data.columns` if it has those, else detected."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"data": value} if isinstance(value, str) else value


class Data(Block):
    train: Text
    """The training rows: a file, a folder or a Hub dataset. `--data` sets it."""
    eval: Text | None = None
    """The test rows, which give the verdict.
    Default: split from `train`."""
    eval_ids: Text | None = Field(default=None, exclude_if=absent)
    """A file of row ids: [only those rows](data.md#pinning-the-test-rows) of `eval` are the test
    rows."""
    dev: Text | None = None
    """The rows that validation sees.
    Default: split from `train`, if a stage validates."""
    columns: Columns = Field(default_factory=Columns)
    """Which column is what. `--columns` sets it.
    Default: detected."""
    eval_columns: Columns | None = None
    """For the `eval` and `dev` files, if theirs differ. `{}` detects them.
    Default: as `columns`."""
    eval_fraction: ProperShare = 0.2
    """The share of prompts to split off as test rows: at most 500."""
    dev_fraction: ProperShare = 0.1
    """The share of prompts to split off as dev rows: at most 200."""
    train_fraction: float | None = Field(default=None, gt=0, le=1, exclude_if=absent)
    """The [share of `train`'s training rows](data.md#less-data-and-more) to train on.
    Default: 1."""
    mix: Mix | None = Field(default=None, exclude_if=absent)
    """[More training rows](data.md#less-data-and-more)."""

    @model_validator(mode="after")
    def _ids_are_of_a_file(self) -> Self:
        if self.eval_ids and not self.eval:
            raise ValueError("has eval_ids but no eval; name the file that holds those rows")
        return self


class Preprocessing(Block):
    system_prompt: str | None = None
    """Added to rows whose messages have none of their own. It turns off detection of a `system`
    column.
    Default: that of GRPO's environment, if it has one."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a training row; for GRPO, in its prompt.
    Default: the longest row, within the model's context."""
    overlong: Literal["drop", "truncate"] = "drop"
    """`truncate` keeps the start of the row. A row with no reply left is dropped."""
    dedup: Literal["exact", "none"] = "exact"
    """`exact` trains on a repeated row once."""
    chat_template: Literal["auto", "model", "plain"] = "auto"
    """`auto` is the model's own, [if it can be learned](tokens.md#base-models)."""
