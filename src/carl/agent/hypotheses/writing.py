"""A hypothesis as a config file, whose paths hold from where it is written."""

import os
import re
from io import BytesIO
from itertools import count
from pathlib import Path

import yaml

from carl.handles.data.safe_files import write_out
from carl.runtime.yaml_file import parse_yaml
from carl.train.config import load_config, portable
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError

FOLDER = "hypotheses"


def slug(statement: str) -> str:
    words = "-".join(re.findall(r"[^\W_]+", statement.lower()))
    return (words[:41].rpartition("-")[0] if len(words) > 40 else words) or "hypothesis"


def text_of(config: Config, folder: Path, project: Path) -> str:
    """It has been through the loader of `carl train`, as a file in `folder`."""
    given = config.model_dump(mode="json", exclude_unset=True)
    order = dict.fromkeys(["name", "hypothesis", *given])
    values = {name: portable(given[name], folder, project) for name in order if given.get(name)}
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=100)
    blocks = parse_yaml(text, "the new config").value
    again = load_config(None, [(name, each, name) for name, each in blocks.items()], folder)
    if again.model_dump() != config.model_dump():
        hint = "Choose another place with --output."
        raise CarlError("carl.config.invalid", f"The config would change in {folder}.", hint)
    return text


def unused_name(folder: Path, name: str, text: str) -> Path:
    """Or the name of the file that already says just this."""
    files = (folder / f"{name}{f'-{n}' * (n > 1)}.yaml" for n in count(1))
    return next(each for each in files if not os.path.lexists(each) or _says(each, text))


def write(file: Path, text: str, *, force: bool) -> None:
    if _says(file, text):
        return
    refuse_to_replace(file, force=force)
    write_out(BytesIO(text.encode()), file, 0o666, force=force)


def refuse_to_replace(file: Path, *, force: bool) -> None:
    if os.path.lexists(file) and not force:
        hint = "Choose another name, or pass --force."
        raise InputError("carl.hypothesis.exists", f"{file} already exists.", hint)


def _says(file: Path, text: str) -> bool:
    fits = file.is_file() and not file.is_symlink() and file.stat().st_size == len(text.encode())
    return fits and file.read_bytes() == text.encode()
