"""Changing a settings.toml, and keeping its comments."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from carl.runtime.project import user_state
from carl.runtime.settings import FILE_NAME
from carl_core.errors import InputError
from carl_core.files import atomic_path
from carl_core.paths import real
from carl_core.redaction import mask

if TYPE_CHECKING:
    from tomlkit import TOMLDocument


def of_user() -> Path:
    return user_state() / FILE_NAME


def of_project(project: Path) -> Path:
    return project / ".carl" / FILE_NAME


@contextmanager
def locked() -> Iterator[None]:
    """One editor at a time, so that neither loses the other's line."""
    user_state().mkdir(parents=True, exist_ok=True)
    descriptor = os.open(user_state() / "settings.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def parsed(file: Path) -> "TOMLDocument":
    """Whatever its names and values, so that a bad one can be mended."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    try:
        return tomlkit.parse(file.read_bytes().decode("utf-8-sig") if file.exists() else "")
    except (TOMLKitError, UnicodeDecodeError) as error:
        raise InputError(
            "carl.settings.invalid",
            mask(f"{file} is not UTF-8 TOML: {error}"),
            'Mend it in an editor, or delete it. Write one setting a line: device = "cpu"',
        ) from None


def change(file: Path, values: dict[str, str | None]) -> None:
    """None removes a setting. Hold `locked`."""
    from tomlkit.items import AoT, Table

    document = parsed(file)
    before = document.as_string()
    for name, value in values.items():
        if value is None or isinstance(document.get(name), Table | AoT):
            document.pop(name, None)
        if value is not None:
            document[name] = value
    if (text := document.as_string()) == before:
        return
    if "\r\n" in before:
        text = text.replace("\r\n", "\n").replace("\n", "\r\n")
    # A link, as into a repository of dotfiles, stays a link.
    target = real(file)
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(target) as scratch:
        scratch.write_bytes(text.encode())
        if target.exists():
            shutil.copymode(target, scratch)
