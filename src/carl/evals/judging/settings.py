"""The `eval.judge` block. Its docstrings go into docs/configuration.md; see `train.schema`."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from carl.evals.scorers import CHECKS, CODE
from carl.evals.user_scorer import split_reference
from carl.llm.choosing import PROVIDERS

OVERLAP = "overlap"
SENTINELS = (*CHECKS, CODE, OVERLAP)
RUBRIC = "The answer is correct, and it does what the question asks."


def _provider(name: str) -> str:
    if name not in PROVIDERS:
        raise ValueError(f"should be one of {', '.join(PROVIDERS)}, not '{name}'")
    return name


def _address(url: str) -> str:
    # The value isn't quoted: it may hold a password.
    if not re.fullmatch(r"https?://[^\s@?#\\]+", url) or not urlsplit(url).hostname:
        raise ValueError("should be an http(s) URL, with no user, password or query")
    return url.rstrip("/")


def _sentinel(name: str) -> str:
    if name not in SENTINELS and not split_reference(name):
        raise ValueError(f"should be {', '.join(SENTINELS)} or file.py:function, not '{name}'")
    return name


def _amount(value: Any) -> Any:
    return value.removeprefix("$") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [each.strip() for each in value.split(",")] if isinstance(value, str) else value


Text = Annotated[str, Field(pattern=r"\S")]
Dollars = Annotated[float, BeforeValidator(_amount), Field(ge=0, le=1e6)]


class Member(BaseModel):
    """One judge. As text, it is provider:model or provider:model@URL."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    provider: Annotated[str, AfterValidator(_provider)]
    """One of the [providers](providers.md) of chat."""
    model: Text
    """The provider's name for it."""
    base_url: Annotated[str, AfterValidator(_address)] | None = None
    """Another address than the provider's. It gets [a key of its own](judges.md#settings)."""
    family: Text | None = None
    """Judges of one family share their faults, so you are warned if there is only one.
    Default: told by the model's name."""
    input_price: Dollars | None = None
    """Dollars for a million input tokens. Give both prices or neither.
    Default: the known price, if there is one."""
    output_price: Dollars | None = None
    """The same for output tokens.
    Default: the known price, if there is one."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (found := re.fullmatch(r"([^:]+):(.+?)(?:@(https?://.*))?", value.strip())):
            raise ValueError("should be PROVIDER:MODEL, such as anthropic:claude-haiku-5-5")
        return dict(zip(("provider", "model", "base_url"), found.groups(), strict=True))

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("has only one of input_price and output_price")
        if self.provider == "local" and self.base_url:
            raise ValueError("has a base_url, but a local model runs in this process")
        return self

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}" + (f"@{self.base_url}" if self.base_url else "")


class Judge(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    models: Annotated[list[Member], BeforeValidator(_listed), Field(min_length=1, max_length=15)]
    """Up to 15, each `PROVIDER:MODEL`, `PROVIDER:MODEL@URL` or a block. `--judge` sets it."""
    rubric: Text = RUBRIC
    """What the judges look for. They also see the row's reference, if it has one. `--rubric`
    sets it."""
    mode: Literal["grade", "pairwise"] = "grade"
    """`grade` is pass or fail. `pairwise` sets the answer against the reference. `--judge-mode`
    sets it."""
    sentinel: Annotated[str, AfterValidator(_sentinel)] | None = None
    """`exact`, `contains`, `numeric`, `regex`, `json`, `code`, `overlap` or `file.py:function`.
    `--sentinel` sets it.
    Default: from the row."""
    sentinel_pass: float = 0.5
    """The sentinel's lowest passing score."""
    max_budget_usd: Dollars | None = None
    """The cap on all judges together, for one command. `--max-budget-usd` sets it.
    Default: the setting of that name, else 2."""
    max_reply_tokens: int = Field(default=1024, ge=16)
    """Of a judge's reply, with its thinking."""
    concurrency: int = Field(default=4, ge=1, le=32)
    """Calls at once, for each judge. Local models take turns, and all stay in memory."""

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        names = [member.name for member in self.models]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"lists {twice} twice, and a judge has one vote")
        return self

    def scorer_names(self) -> list[str]:
        """Other scorers that judging runs."""
        return [self.sentinel] if self.sentinel and self.sentinel != OVERLAP else []
