"""Reading carl.yaml and the flags that override it, with errors that name the line."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from carl.data.sources import locate
from carl.evals.user_scorer import split_reference
from carl.runtime.manual import page
from carl.runtime.project import CONFIG_NAME, find_project
from carl.runtime.runs import CONFIG, Run
from carl.runtime.validation import Schema, invalid, where
from carl.runtime.yaml_file import NULLS, Document, KeyPath, parse_yaml, read_yaml
from carl.train.backends import finding
from carl.train.schema import Config, Controls
from carl_core.errors import InputError
from carl_core.paths import real

SHORTHANDS = {"coherence": "kind", "retain": "data", "mix": "data"}
"""Blocks that may be written as the value of one of their keys."""
SCHEMA = Schema(
    Config,
    f"{page('configuration.md')} describes every key.",
    how_to_give={
        "model.base": "Pass --model, or set it in carl.yaml. `carl demo` runs an example.",
        "data.train": "Pass --data, or set it in carl.yaml.",
        "data.mix.data": "Name the rows to mix in, as with --set data.mix.data=FILE.",
    },
    synonyms={"lr": "learning_rate", "r": "rank"},
)
_PATHS = {
    "base",
    "start_adapter",
    "train",
    "eval",
    "eval_ids",
    "dev",
    "mix",
    "data",
    "scorer",
    "sentinel",
    "rewards",
}

Override = tuple[str, Any, str]
"""A dotted key, its value, and the flag that gave it."""


def parse_set(assignment: str) -> Override:
    key, equals, text = assignment.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise invalid(f"--set {assignment} is not KEY=VALUE.", "Try --set training.steps=20.")
    flag = f"--set {key}"
    # Only brackets and quotes are read as YAML, so that a sentence with a colon stays a sentence.
    structured = text in NULLS or text[0] + text[-1] in ("[]", "{}", '""', "''")
    return key.strip(), parse_yaml(text, flag).value if structured else text, flag


def config_file(cwd: Path, given: str | None) -> Path | None:
    """The one that --config names, or else the project's, if it has one."""
    if given is not None:
        return cwd / Path(given).expanduser()
    project = find_project(cwd)
    return project / CONFIG_NAME if project and (project / CONFIG_NAME).is_file() else None


def load_config(file: Path | None, overrides: Sequence[Override], cwd: Path) -> Config:
    document = read_yaml(file) if file else Document()
    if document.value is None:
        document.value = {}
    if not isinstance(document.value, dict):
        raise invalid(f"{file} is not a set of keys.", "Start it with `model:` and `data:`.")
    if file:
        _anchor_paths(document.value, file.resolve().parent)
    for override in overrides:
        for each in [override, *_for_stages(document, *override)]:
            _apply(document, *each)
    _anchor_paths(document.value, cwd)
    config = SCHEMA.validate(document)
    _refuse_unknown_backend(config, document)
    _refuse_idle_resonant(config, document)
    return config


def config_of(run: Run) -> Config:
    return load_config(run.path / CONFIG, [], run.path)


def config_given(cwd: Path, arguments: Mapping[str, Any], *more: Override) -> Config:
    """By an operation's --config and --set."""
    overrides = [*map(parse_set, arguments["settings"]), *more]
    return load_config(config_file(cwd, arguments["config"]), overrides, cwd)


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def portable(value: Any, folder: Path, project: Path, key: str = "") -> Any:
    """A config, or the part of one at `key`, with the project's paths relative to `folder`."""
    if isinstance(value, dict):
        return {
            name: portable(each, folder, project, f"{key}.{name}") for name, each in value.items()
        }
    if isinstance(value, list):
        return [portable(each, folder, project, key) for each in value]
    names_a_file = key.rpartition(".")[2] in _PATHS and "columns" not in key
    if names_a_file and isinstance(value, str) and Path(value).is_relative_to(project):
        # Without a dot in front, it could be taken for a name on the Hub.
        return re.sub(r"^(?!\.\./)", "./", os.path.relpath(value, folder))
    return value


def _for_stages(document: Document, key: str, value: Any, flag: str) -> Iterator[Override]:
    """A flag beats the file, so it also replaces what the file's stages say for the same key."""
    block, _, rest = key.partition(".")
    control, training = rest.partition(".")[0], document.value.get("training")
    stages = training.get("stages") if isinstance(training, dict) else None
    if block != "training" or control not in Controls.model_fields or not isinstance(stages, list):
        return
    names = ("steps", "epochs") if control in ("steps", "epochs") else (control,)
    for at, stage in enumerate(stages):
        own = [name for name in names if isinstance(stage, dict) and name in stage]
        origins = [document.origin(("training", "stages", at, name)) or "" for name in own]
        if own and not any(origin.startswith("--set training.stages") for origin in origins):
            yield f"training.stages.{at}.{rest}", deepcopy(value), flag


def _apply(document: Document, key: str, value: Any, flag: str) -> None:
    *parents, last = key.split(".")
    holder: Any = document.value
    path: KeyPath = ()
    for part in parents:
        slot = _slot(holder, part, flag)
        path = (*path, slot)
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if not isinstance(inner, dict | list):
            inner = holder[slot] = {SHORTHANDS[part]: inner} if part in SHORTHANDS and inner else {}
            document.origins[path] = flag
        holder = inner
    slot = _slot(holder, last, flag)
    holder[slot] = value
    if isinstance(holder, dict) and last in ("steps", "epochs") and value is not None:
        holder.pop("epochs" if last == "steps" else "steps", None)
    path = (*path, slot)
    kept = {at: origin for at, origin in document.origins.items() if at[: len(path)] != path}
    document.origins = kept | {path: flag}


def _slot(holder: Any, part: str, flag: str) -> Any:
    if not isinstance(holder, list):
        return part
    if not part.isdecimal() or int(part) >= len(holder):
        raise invalid(
            f"{flag}: '{part}' is not a place in a list of {len(holder)}.",
            "Items are numbered from 0, as in training.stages.0.steps.",
        )
    return int(part)


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make paths absolute. Whatever has the wrong type is left for validation to report."""

    def absolute(path: str | Path) -> Path:
        return real(folder / Path(path).expanduser())

    def scorer(name: Any) -> Any:
        if isinstance(name, list):
            return [scorer(each) for each in name]
        reference = split_reference(name) if isinstance(name, str) else None
        return f"{absolute(reference[0])}:{reference[1]}" if reference else name

    def model(name: Any) -> Any:
        local = name and isinstance(name, str) and (name[0] in "./~" or absolute(name).is_dir())
        return str(absolute(name)) if local else name

    def data(name: Any) -> Any:
        return locate(name, folder) if name and isinstance(name, str) else name

    def file(name: Any) -> Any:
        return str(absolute(name)) if name and isinstance(name, str) else name

    def inside(block: Any, key: str) -> Any:
        return block.get(key) if isinstance(block, dict) else None

    training, evaluation = values.get("training"), values.get("eval")
    stages = inside(training, "stages")
    anchors: list[tuple[Any, dict[str, Any]]] = [
        (values.get("model"), {"base": model, "start_adapter": model}),
        (values.get("data"), {"train": data, "eval": data, "dev": data, "mix": data}),
        (values.get("data"), {"eval_ids": file}),
        (inside(values.get("data"), "mix"), {"data": data}),
        (evaluation, {"scorer": scorer, "retain": data}),
        (inside(evaluation, "retain"), {"scorer": scorer, "data": data}),
        (inside(evaluation, "judge"), {"sentinel": scorer}),
        (training, {"rewards": scorer}),
    ]
    for stage in stages if isinstance(stages, list) else []:
        anchors.append((stage, {"rewards": scorer, "data": data}))
    for block, keys in anchors:
        for key, anchor in keys.items():
            if inside(block, key) is not None:
                block[key] = anchor(block[key])


def _refuse_unknown_backend(config: Config, document: Document) -> None:
    try:
        finding.find(config.training.backend)
    except InputError as error:
        error.message = where(document, ("training", "backend")) + error.message
        raise


def _refuse_idle_resonant(config: Config, document: Document) -> None:
    blocks: list[tuple[KeyPath, Controls]] = [(("training",), config.training)]
    blocks += [
        (("training", "stages", at), it) for at, it in enumerate(config.training.stages or [])
    ]
    for path, block in blocks:
        if block.coherence.resonant and block.coherence.kind != "eml":
            key = ".".join(map(str, (*path, "coherence")))
            raise invalid(
                f"{where(document, (*path, 'coherence', 'resonant'))}{key} names a resonant, which "
                f"its kind, {block.coherence.kind}, doesn't use.",
                f"Set {key}.kind to eml, or remove the resonant.",
            )
