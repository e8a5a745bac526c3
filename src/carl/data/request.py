"""What `carl data check` is asked about: its flags and, with no file, the project's carl.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from carl.data.columns import PARTS, parse_columns
from carl.data.sources import locate
from carl.runtime.project import CONFIG_NAME, find_project
from carl.runtime.yaml_file import Document, read_yaml
from carl_core.errors import InputError

_NO_LENGTH = "should be a whole number, 2 or more"


@dataclass(frozen=True)
class Request:
    source: str
    columns: dict[str, str | None] = field(default_factory=dict)
    held_out: str | None = None
    model: str | None = None
    revision: str | None = None
    system_prompt: str | None = None
    max_length: int | None = None
    truncate: bool = False
    chat_template: str = "auto"
    eval_columns: dict[str, str | None] | None = None
    """None is the same as `columns`."""

    @classmethod
    def of(cls, cwd: Path, flags: Mapping[str, Any]) -> "Request":
        request = cls(locate(flags["file"], cwd)) if flags["file"] else _from_project(cwd)
        given = {key: flags[key] for key in ("model", "system_prompt")}
        if (length := flags["max_length"]) is not None:
            if not _is_length(str(length)):
                raise InputError("carl.usage.invalid", f"--max-length {_NO_LENGTH}.", "Try 1024.")
            given["max_length"] = int(length)
        given["held_out"] = flags["held_out"] and locate(flags["held_out"], cwd)
        request = replace(request, **{key: it for key, it in given.items() if it is not None})
        if flags["max_length"] and not request.model:
            raise InputError(
                "carl.usage.invalid", "--max-length counts a model's tokens.", "Pass --model too."
            )
        # A column that happens to be called `system` must not displace the system prompt.
        unwanted = {"system": None} if request.system_prompt else {}
        columns = unwanted | request.columns | parse_columns(flags["columns"])
        return replace(
            request, columns=columns, revision=None if flags["model"] else request.revision
        )


def _from_project(cwd: Path) -> Request:
    """Only the keys that bear on the data. `carl train --dry-run` checks the whole file."""
    folder = find_project(cwd)
    if not folder or not (folder / CONFIG_NAME).is_file():
        raise InputError(
            "carl.usage.invalid",
            f"No file was given, and there is no {CONFIG_NAME} here to name one.",
            "Try `carl data check rows.csv`.",
        )
    config = read_yaml(folder / CONFIG_NAME)
    if not (train := _text(config, "data", "train")):
        raise _invalid(config, ("data", "train"), "is required")
    length = _text(config, "preprocessing", "max_length")
    if length and not _is_length(length):
        raise _invalid(config, ("preprocessing", "max_length"), _NO_LENGTH)
    held_out, model = _text(config, "data", "eval"), _text(config, "model", "base")
    if model and (model[0] in "./~" or (folder / model).is_dir()):
        model = str(folder / Path(model).expanduser())
    template = _text(config, "preprocessing", "chat_template") or "auto"
    # All weights can learn any token, so such a run keeps the model's own template.
    all_weights = "lora" in (_at(config, ("model",)) or {}) and not _at(config, ("model", "lora"))
    return Request(
        locate(train, folder),
        _columns(config, "columns") or {},
        held_out and locate(held_out, folder),
        model,
        _text(config, "model", "revision"),
        _text(config, "preprocessing", "system_prompt"),
        int(length) if length else None,
        _text(config, "preprocessing", "overlong") == "truncate",
        "model" if template == "auto" and all_weights else template,
        _columns(config, "eval_columns"),
    )


def _columns(config: Document, key: str) -> dict[str, str | None] | None:
    if (named := _at(config, ("data", key))) is None:
        return None
    if not isinstance(named, dict) or named.keys() - PARTS.keys():
        raise _invalid(config, ("data", key), f"takes the keys {', '.join(PARTS)}")
    return {part: _text(config, "data", key, part) for part in named}


def _is_length(text: str) -> bool:
    return text.isdecimal() and len(text) < 12 and int(text) >= 2


def _at(config: Document, path: tuple[str, ...]) -> Any:
    value = config.value
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(config: Document, *path: str) -> str | None:
    value = _at(config, path)
    if value is None or isinstance(value, str):
        return value
    raise _invalid(config, path, "should be text")


def _invalid(config: Document, path: tuple[str, ...], fault: str) -> InputError:
    return InputError(
        "carl.config.invalid",
        f"{config.origin(path)}: {'.'.join(path)} {fault}.",
        "Correct it, or give the file to check.",
    )
