"""What the blocks of carl.yaml share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from carl.evals.user_scorer import split_reference

Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(gt=0, lt=1)]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def absent(value: Any) -> bool:
    """Such a key is left out, so that the config of a run without it is the same to the byte."""
    return value is None


def scorer_among(*names: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names and not split_reference(name):
            raise ValueError(f"should be {', '.join(names)} or file.py:function, not '{name}'")
        return name

    return AfterValidator(check)
