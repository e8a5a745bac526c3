"""What a user means by a model: a run, an adapter, a model's folder or a Hub id."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from carl.runtime import registry
from carl.runtime.runs import EVALUATION, RECORD, Run
from carl_core.errors import CarlError, InputError
from carl_core.hashing import hash_file
from carl_core.paths import real

ADAPTER_CONFIG = "adapter_config.json"
EXPORT_RECORD = "carl_export.json"
LOADING = {"dtype": str, "quantize": str, "system_prompt": str, "documents": bool}
"""Of a `ModelSource`: what its weights don't say."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As it is shown: a run's id, a folder or a Hub id."""
    base: str
    revision: str | None = None
    adapter: str | None = None
    dtype: str = "auto"
    quantize: str | None = None
    system_prompt: str | None = None
    run: Run | None = None
    documents: bool = False
    """It was trained on plain text, with no chat format."""
    tokenizer: str | None = None
    """A folder whose chat format stands in for its own."""

    @property
    def is_remote(self) -> bool:
        return not Path(self.base).is_absolute()


def names_a_run(reference: str) -> bool:
    return bool(re.fullmatch("last|[0-9a-f]*", reference))


def find_model(cwd: Path, reference: str, on_damage: Callable[[CarlError], None]) -> ModelSource:
    folder = real(cwd / Path(reference).expanduser())
    if reference and reference != "last" and folder.is_dir():
        return _in_folder(folder)
    if names_a_run(reference):
        return trained_by(registry.find(cwd, reference, on_damage, trained=True))
    if reference[0] in "./~" or folder.exists():
        raise InputError(
            "carl.model.unavailable",
            f"There is no folder {folder}.",
            "Give a run, the folder of an adapter or a model, or a Hub id.",
        )
    return ModelSource(reference, reference)


def trained_by(run: Run) -> ModelSource:
    record = run.read()
    if not (record["adapter_dir"] or record["model_dir"]):
        hints = {
            "running": f"Wait for it: `carl run wait {run.id}`.",
            "completed": "Give a run that `carl train` made.",
        }
        hint = hints.get(record["status"], f"Finish it with `carl train --resume {run.id}`.")
        if record["method"] == EVALUATION:
            hint = f"It is an evaluation. Give the model that it scored, {record['model']}."
        raise InputError(
            "carl.run.no_model",
            f"Run {run.id} holds no trained model. Its status is {record['status']}.",
            hint,
        )
    start = started_from(run)
    if record["adapter_dir"]:
        return replace(start, name=run.id, adapter=record["adapter_dir"])
    return replace(start, name=run.id, base=record["model_dir"], revision=None, adapter=None)


def started_from(run: Run) -> ModelSource:
    """The model as it was before the run, which is the run's baseline."""
    config, surface = run.config(), run.surface()
    model, engine = config["model"], surface["engine"] or {}
    return ModelSource(
        model["start_adapter"] or model["base"],
        model["base"],
        engine.get("model_commit") or model["revision"],
        model["start_adapter"],
        model["dtype"],
        model["quantize"],
        surface.get("system_prompt") or config["preprocessing"]["system_prompt"],
        run,
        # The first releases recorded no columns, and couldn't train on documents.
        documents="text" in surface["data"]["train"].get("columns", ()),
    )


def as_it_began(source: ModelSource) -> ModelSource:
    """For `--before`: `started_from`, once its local weights are shown to be the same."""
    if not source.run:
        raise InputError(
            "carl.usage.invalid", "--before needs a run.", "Give one in place of the model."
        )
    for file, digest in source.run.surface()["model_files"].items():
        if not Path(file).is_file() or hash_file(Path(file)) != digest:
            raise InputError(
                "carl.model.changed",
                f"{file} has changed since run {source.run.id} began.",
                "Put it back as it was.",
            )
    return started_from(source.run)


def ancestry(cwd: Path, *folders: str | None) -> list[Run]:
    """The runs that made these adapters or models, or what those came from."""
    found: dict[Path, Run] = {}
    waiting = list(folders)
    while waiting:
        for run in (each for each in _makers(cwd, waiting.pop()) if each.path not in found):
            found[run.path], model = run, run.config()["model"]
            # An evaluation made nothing, and leads to the model that it scored.
            waiting += [model["base"], model.get("start_adapter") or model.get("adapter")]
    return [run for run in found.values() if run.read()["method"] != EVALUATION]


def _makers(cwd: Path, name: str | None) -> list[Run]:
    if not name or not (folder := Path(name)).is_absolute():
        return []
    if folder.name in ("adapter", "model") and (folder.parent / RECORD).is_file():
        return [Run(folder.parent)]
    if not (folder / EXPORT_RECORD).is_file():
        return []
    # Searched rather than parsed: a damaged record only means that the run is not known.
    record = (folder / EXPORT_RECORD).read_text(encoding="utf-8", errors="replace")
    runs = registry.known_runs(cwd, everywhere=True)
    return [run for run in runs if f'"run_id": "{run.id}"' in record]


def _in_folder(folder: Path) -> ModelSource:
    if (folder / RECORD).is_file():
        return trained_by(Run(folder))
    if folder.name in ("adapter", "model") and (folder.parent / RECORD).is_file():
        return trained_by(Run(folder.parent))
    if (folder / ADAPTER_CONFIG).is_file():
        return replace(adapter_in(folder, str(folder)), **_as_in_the_library(folder))
    return ModelSource(str(folder), str(folder))


def _as_in_the_library(folder: Path) -> dict[str, Any]:
    """How an adapter that `carl genome export` wrote is prompted and loaded."""
    if not (file := folder / EXPORT_RECORD).is_file():
        return {}
    try:
        record = json.loads(file.read_bytes())
    except ValueError:
        # As for its ancestry, a damaged record only means that this is not known.
        return {}
    if not isinstance(record, dict) or "artifact" not in record:
        return {}
    return {key: record[key] for key, kind in LOADING.items() if isinstance(record.get(key), kind)}


def adapter_in(folder: Path, name: str) -> ModelSource:
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        base = settings["base_model_name_or_path"].strip()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            "carl.adapter.unavailable",
            f"Can't tell which model '{name}' adapts: {error!r}.",
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}.",
        ) from error
    return ModelSource(name, base, settings.get("revision"), str(folder))
