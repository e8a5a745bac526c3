"""The `eval.judge` block."""

from pydantic import BaseModel, ConfigDict


class Judge(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def scorer_names(self) -> list[str]:
        """Other scorers that judging runs."""
        return []
