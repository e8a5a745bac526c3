"""What is known of a run, small enough to commit: a line of the registry's export."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from carl.evals.conditions import NATIVE
from carl.evals.exam import describe_rows
from carl.evals.judging.backing import Checked, is_judged
from carl.evals.scorers import JUDGE
from carl.evals.user_scorer import split_reference
from carl.research import instability
from carl.research.anchor import effective_keys
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CANDIDATE, CONFIG, RETAIN_CANDIDATE, Run, unreadable
from carl.train import provenance
from carl.train.compute.finding import LOCAL
from carl.train.config import load_config, portable
from carl.train.keys import BACKEND
from carl.train.needs import data_uses
from carl.train.planning import outline
from carl.train.schema import Config
from carl_core.files import read_lines
from carl_core.hashing import hash_value
from carl_core.redaction import mask

FORMAT = 1
SCORED = ("completed", "gate_failed")
BESIDE = ("brier", "roc_auc", "label_accuracy", "stop_rate", "phi")


class Source(BaseModel):
    path: str
    sha256: str
    rows: int
    rows_hash: str
    columns_hash: str | None = None
    """Of the columns that a row's id leaves out, where the user's code is given them."""

    def has_the_rows_of(self, other: "Source") -> bool:
        columns = {self.columns_hash, other.columns_hash} - {None}
        return self.rows_hash == other.rows_hash and len(columns) < 2


class Role(BaseModel):
    """What a sweep made the run for."""

    sweep_id: str
    order: int | None = None
    overrides: dict[str, Any] = {}
    variant: dict[str, Any] = {}
    """For a follow-up: the step of the row's adequacy plan."""


class Facts(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format: int = FORMAT
    run_id: str
    status: str
    role: Role | None
    seed: int
    keys: dict[str, Any]
    evaluation: dict[str, Any]
    data: dict[str, Source]
    anchor_data: dict[str, Source]
    """What the anchor's config read when this run began. Its own may differ by design."""
    files: dict[str, str]
    """Hashes of the user's code and of local weights."""
    environment: dict[str, str | None]
    steps: int
    train_seconds: float | None
    trainable_parameters: int | None
    instability: dict[str, Any]
    warnings: list[str]
    failure: dict[str, str] | None
    untrained: float | None
    """The score of the model that it started from."""
    beside: dict[str, float]
    collapsed: bool
    scores: list[float | None]
    retained: list[float | None]
    """Both are in the order of their rows' ids."""
    sentinel: Checked | None = Field(default=None, exclude_if=lambda it: it is None)
    """If judges gave the scores."""

    @property
    def scored(self) -> bool:
        return self.status in SCORED and any(each is not None for each in self.scores)

    @property
    def backend(self) -> str:
        return str(self.keys.get(BACKEND, NATIVE))

    @property
    def ran_elsewhere(self) -> bool:
        return self.environment.get("compute") not in (None, LOCAL)

    @property
    def mean(self) -> float:
        return fmean(each for each in self.scores if each is not None)


def facts_of(run: Run, root: Path) -> Facts:
    record, surface = run.read(), run.surface()
    config = load_config(run.path / CONFIG, [], root)
    gate, engine = record["gate"] or {}, surface["engine"] or {}
    after, failure = gate.get("after") or {}, record["failure"]
    data = sources(surface["data"], root)
    return Facts(
        run_id=run.id,
        status=record["status"],
        role=record.get("sweep"),
        seed=config.training.seed,
        keys=effective_keys(config, root, surface["data"]["train"]["rows"]),
        evaluation=portable(config.eval.model_dump(mode="json"), root, root),
        data=data,
        anchor_data=(record.get("sweep") or {}).get("anchor_data", data),
        files=_files(surface, root),
        environment=surface["packages"]
        | {key: surface[key] for key in ("python", "platform")}
        | {key: engine.get(key) for key in ("device", "dtype", "model_commit")}
        | {"hardware": engine.get("device_name"), "compute": _kind_of_place(record)},
        steps=record["step"],
        train_seconds=_train_seconds(run) if gate else None,
        # An engine that only scored another trainer's weights trained none.
        trainable_parameters=engine.get("trainable_parameters") or None,
        instability=instability.measure(run),
        warnings=sorted({each["code"] for each in record["warnings"]}),
        failure=failure and {"code": failure["code"], "message": told(failure["message"], root)},
        untrained=gate.get("baseline"),
        beside={key: after[key] for key in BESIDE if after.get(key) is not None},
        collapsed=bool(after.get("collapsed")),
        scores=[*scores_by_id(run).values()] if gate else [],
        retained=[*scores_by_id(run, RETAIN_CANDIDATE).values()] if gate else [],
        sentinel=sentinel_of(run) if gate.get("scorer") == JUDGE else None,
    )


def _kind_of_place(record: dict[str, Any]) -> str:
    """Not the address, which doesn't belong in a file that is committed."""
    return str((record.get("compute") or {}).get("address") or LOCAL).partition(":")[0]


def sentinel_of(run: Run) -> Checked:
    lines = sorted(read_lines(run.path / CANDIDATE)[0], key=lambda line: line["id"])
    return Checked.of([line["details"] for line in lines if is_judged(line.get("details"))])


def scores_by_id(run: Run, file: str = CANDIDATE) -> dict[str, float | None]:
    try:
        lines = sorted(read_lines(run.path / file)[0], key=lambda line: line["id"])
        return {line["id"]: line["score"] for line in lines}
    except (ValueError, KeyError, TypeError) as error:
        raise unreadable(run.path / file, error) from error


def sources(described: dict[str, Any], root: Path) -> dict[str, Source]:
    return {
        name: Source(**each | {"path": from_root(each["path"], root)})
        for name, each in described.items()
    }


def sources_now(config: Config, context: Context, root: Path) -> dict[str, Source]:
    """Before any row is dropped for its length."""
    for use in data_uses(config):
        context.require(use)
    config, _, sets = outline(config, context.poll)
    found = sources({name: describe_rows(each) for name, each in sets.items()}, root)
    own = {name for name in config.scorer_names() if split_reference(name)}
    for name, dataset in sets.items():
        # A reviewed set holds its rulings in a column.
        reads_columns = config.eval.scorer in (*own, JUDGE)
        if reads_columns if name == "test" else own:
            rows = sorted(hash_value([row.id, row.columns]) for row in dataset.rows)
            found[name].columns_hash = hash_value(rows)
    return found


def files_now(config: Config, context: Context, root: Path) -> dict[str, str]:
    code = (each[0] for each in map(split_reference, config.scorer_names()) if each)
    for path in map(Path, filter(None, [*code, config.model.base, config.model.start_adapter])):
        if path.is_absolute():
            context.require(Use("read", path))
    return _files(provenance.files(config), root)


def _files(surface: dict[str, Any], root: Path) -> dict[str, str]:
    found = surface["code"] | surface["model_files"] | surface.get("model_settings", {})
    return {from_root(name, root): digest for name, digest in found.items()}


def from_root(path: str, root: Path) -> str:
    return str(portable(path, root, root, "data"))


def told(message: str, root: Path) -> str:
    """Fit for a file that is committed."""
    return mask(" ".join(message.replace(f"{root}/", "").split()))


def _train_seconds(run: Run) -> float:
    try:
        return float(json.loads((run.path / "telemetry.json").read_bytes())["train_seconds"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(run.path / "telemetry.json", error) from error
