"""A task prompt's place in its config: `preprocessing.system_prompt`."""

import shutil
from pathlib import Path
from typing import Any, Literal

from carl.runtime.deployments.edits import BLOCK, KEY
from carl.runtime.yaml_file import parse_yaml, read_yaml
from carl_core.errors import InputError
from carl_core.files import atomic_path
from carl_core.paths import real

BEFORE, AFTER = "config.before", "config.after"
"""In the evolution's folder, so that a rollback can give back the very bytes."""


def prompt_in(file: Path) -> str:
    from carl.train.config import load_config

    return load_config(file, [], file.parent).preprocessing.system_prompt or ""


def with_prompt(file: Path, text: str) -> bytes:
    """The file as it would be. With no text, it would have no such key."""
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

    from carl.research import commented

    def written(value: str) -> bytes:
        def edit(values: Any) -> None:
            block = values.get(BLOCK)
            if text and block is None:
                values[BLOCK] = {KEY: value}
            elif text:
                block[KEY] = value
            elif block and KEY in block:
                del block[KEY]

        return commented.edited(file, edit).encode()

    # A block is easier to read, but can't hold every text.
    if "\n" in text and text.replace("\n", "").isprintable() and not text[0].isspace():
        block = written(LiteralScalarString(text))
        if _differs_only_in(file, block, text):
            return block
    if not _differs_only_in(file, quoted := written(DoubleQuotedScalarString(text)), text):
        raise InputError(
            "carl.config.invalid",
            f"Can't set {BLOCK}.{KEY} in {file} without changing something else in it.",
            "Write that key out plainly, with no anchor or merge, and try again.",
        )
    return quoted


def _differs_only_in(file: Path, content: bytes, text: str) -> bool:
    from carl.research.anchor import canonical

    old, new = read_yaml(file).value, parse_yaml(content, str(file)).value
    for each in (old, new):
        # A copy, since another key may be an alias of the block.
        each[BLOCK] = dict(each.get(BLOCK) or {})
    old[BLOCK].pop(KEY, None)
    return (new[BLOCK].pop(KEY, None) or "") == text and canonical(old) == canonical(new)


def _replace(file: Path, content: bytes, text: str) -> None:
    """A link to it stays a link, and it keeps its mode."""
    with atomic_path(real(file)) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(content)
        shutil.copymode(file, scratch)
        if prompt_in(scratch) != text:
            message = f"The prompt would not be read back from {file} as it is."
            raise InputError("carl.config.invalid", message, "The file is unchanged.")


def deploy(file: Path, text: str, folder: Path) -> None:
    if prompt_in(file) == text:
        return
    content = with_prompt(file, text)
    for name, kept in ((BEFORE, file.read_bytes()), (AFTER, content)):
        with atomic_path(folder / name) as scratch:
            scratch.write_bytes(kept)
    _replace(file, content, text)


def restore(
    file: Path, text: str, before: str, folder: Path
) -> Literal["restored", "unchanged", "edited"]:
    """A prompt that is neither of the two is somebody's own work, and is left."""
    if (now := prompt_in(file)) != text:
        return "unchanged" if now == before else "edited"
    is_untouched = (folder / AFTER).is_file() and (folder / AFTER).read_bytes() == file.read_bytes()
    content = (folder / BEFORE).read_bytes() if is_untouched else with_prompt(file, before)
    _replace(file, content, before)
    return "restored"
