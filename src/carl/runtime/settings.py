"""Settings describe the machine, not the experiment: flag, then environment, project and user."""

import os
import tomllib
from pathlib import Path

from carl.runtime.project import find_project, user_state
from carl_core.errors import InputError

DEFAULTS = {"device": "auto"}
FILE_NAME = "settings.toml"


def setting(name: str, cwd: Path, flag: str | None = None) -> str:
    if given := flag or os.environ.get(f"CARL_{name.upper()}"):
        return given
    project = find_project(cwd)
    for folder in [*([project / ".carl"] if project else []), user_state()]:
        if name in (values := _read(folder / FILE_NAME)):
            return str(values[name])
    return DEFAULTS[name]


def _read(path: Path) -> dict[str, object]:
    if not path.is_file():
        return {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            "carl.settings.invalid", f"{path}: {error}", 'Write one setting a line: device = "cpu"'
        ) from error
    if unknown := sorted(values.keys() - DEFAULTS.keys()):
        raise InputError(
            "carl.settings.invalid",
            f"{path}: unknown setting '{unknown[0]}'.",
            f"The settings are: {', '.join(DEFAULTS)}.",
        )
    return values
