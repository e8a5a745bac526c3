"""What `carl eval inspect` was asked to do, and the run that it is kept as."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import yaml

from carl.evals.inspecting.tasks import Spec
from carl.runtime import registry
from carl.runtime.models import ModelSource
from carl.runtime.operation import Context
from carl.runtime.runs import CONFIG, EVALUATION, FORMAT, SURFACE, Run
from carl_core import __version__
from carl_core.files import write_json, write_text
from carl_core.hashing import hash_file, hash_value
from carl_core.redaction import mask_all


@dataclass(frozen=True)
class Request:
    spec: Spec
    task_args: Sequence[str]
    source: ModelSource
    start: ModelSource | None
    """The model to compare it with."""
    grader: ModelSource | None
    scorer: str | None
    higher_is_better: bool
    system_prompt: str | None
    options: dict[str, Any]
    """Those of `inspect_ai.eval` that were given. Each overrides the task's own."""
    device: str


def rows_hash(ids: Collection[str]) -> str:
    return hash_value(sorted(ids))


def create_run(request: Request, name: str, ids: Collection[str], context: Context) -> Run:
    return registry.create(
        context.cwd,
        lambda run: describe(run, request, ids),
        name=name,
        model=request.source.name,
        method=EVALUATION,
        total_steps=0,
        evaluation=None,
    )


def describe(
    run: Run,
    request: Request,
    ids: Collection[str],
    *,
    scorer: str | None = None,
    max_new_tokens: int | None = None,
    engine: dict[str, Any] | None = None,
) -> None:
    """With the keys of any evaluation's files. Some values are known only once the task has run."""
    source, file = request.source, request.spec.file
    model = ("base", "revision", "adapter", "dtype", "quantize")
    config = {
        "model": {key: getattr(source, key) for key in model},
        "data": {"eval": str(request.spec), "columns": {}},
        "preprocessing": {"system_prompt": request.system_prompt or None},
        "eval": {
            "scorer": scorer or request.scorer or "",
            "pattern": None,
            "max_new_tokens": max_new_tokens,
            "min_gain": 0,
        },
        "inspect": {
            "task": str(request.spec),
            "task_args": mask_all(request.task_args),
            "grader": request.grader and request.grader.name,
            **request.options,
        },
    }
    # The hash is of the file as it was loaded, which is before the first call.
    was = run.surface()["data"]["test"] if (run.path / SURFACE).exists() else None
    tested = was or {
        "path": str(file or request.spec),
        "sha256": hash_file(file) if file else None,
        "columns": {},
        "rows": len(ids),
        "dropped": 0,
        "rows_hash": rows_hash(ids),
    }
    packages = {"carl-workbench": __version__, "inspect-ai": metadata.version("inspect-ai")}
    surface = {"format": FORMAT, "data": {"test": tested}, "packages": packages, "engine": engine}
    write_text(run.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    write_json(run.path / SURFACE, surface)
