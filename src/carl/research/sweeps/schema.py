"""What a sweep's files may hold. None of them holds a score."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from carl.research.facts import Source

FORMAT = 1
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"

Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Family = Literal["model", "training", "data", "preprocessing"]
Policy = Literal["benchmark_full", "screen_only"]
Decision = Literal["keep", "reject", "defer"]
Status = Literal["ready", "running", "interrupted", "completed", "screened", "failed", "skipped"]
Interpretation = Literal["pending", "diagnostic", "open", "settled", "overruled"]
Step = dict[str, Any] | str
"""Of an adequacy plan: overrides to try, or a task for a person, done once it starts with [x]."""


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_left_out(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}


class Confounder(Block):
    code: str = "noted"
    blocking: bool = True
    message: str

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"message": value} if isinstance(value, str) else value


class Overrule(Block):
    proposed: Decision
    reason: Annotated[str, Field(pattern=r"\S")]
    by: str | None = None
    at: str | None = None


class Row(Block):
    order: PositiveInt
    delta_ref: Name
    status: Status = "ready"
    description: str = ""
    rationale: str = ""
    hypothesis: str = ""
    family: Family | None = None
    overrides: dict[str, Any] = {}
    parameter_adequacy_plan: list[Step] = []
    execution_policy: Policy = "benchmark_full"
    folder: Annotated[str | None, Field(pattern=r"^rows/\d[\w.-]*$")] = None
    run_id: str | None = None
    other_seed_run_ids: list[str] = []
    followup_run_ids: list[str] = []
    failure: str | None = None
    decision: Decision | None = None
    proposed: Decision | None = None
    """What `decide` last proposed. A decision that differs was a person's, and needs `overrule`."""
    overrule: Overrule | None = None
    interpretation_status: Interpretation = "pending"
    confounders: list[Confounder] = []
    next_action: str = ""
    notes: str | list[str] = ""

    @property
    def label(self) -> str:
        return f"{self.order} {self.delta_ref}"

    @property
    def run_ids(self) -> list[str]:
        return [*filter(None, [self.run_id]), *self.other_seed_run_ids]

    @property
    def note_lines(self) -> list[str]:
        return [*filter(None, [self.notes] if isinstance(self.notes, str) else self.notes)]

    @property
    def is_screen(self) -> bool:
        return self.execution_policy == "screen_only"

    @property
    def variants(self) -> list[dict[str, Any]]:
        return [step for step in self.parameter_adequacy_plan if isinstance(step, dict)]


class Queue(Block):
    format: int = FORMAT
    rows: list[Row] = []


class Held(Block):
    run_id: str | None = None
    other_seed_run_ids: list[str] = []
    source: str
    config_hash: str
    config: dict[str, Any]
    data: dict[str, Source]

    @property
    def run_ids(self) -> list[str]:
        return [*filter(None, [self.run_id]), *self.other_seed_run_ids]


class Control(Block):
    """The model before any training. Its score is the `untrained` of the anchor's runs."""

    model: str
    start_adapter: str | None = None


class Lock(Block):
    rows: PositiveInt
    test_set: str
    scorer: str
    scorer_hash: str
    columns_hash: str | None = None


class Ending(Block):
    at: str
    promoted_row: PositiveInt | None = None
    queue_hash: str


class Definition(Block):
    format: int = FORMAT
    sweep_id: Name
    description: str = ""
    status: Literal["open", "finished"] = "open"
    parent: Name | None = None
    created_at: str
    primary_metric: Literal["accuracy", "log_loss", "bits_per_character", "score"]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    anchor: Held
    control_baseline: Control
    locked_eval: Lock
    finished: Ending | None = None


class Delta(Block):
    family: Family
    description: str = ""
    rationale: str = ""
    overrides: dict[str, Any] = {}
    example: str | None = None
    """For one that has no overrides of its own: what to pass to --set."""
    parameter_adequacy_plan: list[Step] = []


class Catalogue(Block):
    format: int = FORMAT
    deltas: dict[Name, Delta] = {}


class Listed(Block):
    sweep_id: Name
    status: Literal["open", "finished"] = "open"
    parent: Name | None = None


class Index(Block):
    format: int = FORMAT
    sweeps: list[Listed] = []
