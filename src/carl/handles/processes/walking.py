"""Looking through folders that a process may have shaped."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from carl.runtime.access.places import SENSITIVE_FILE, SENSITIVE_FOLDERS


def entries(folder: Path, enter: Callable[[Path], bool]) -> Iterator[os.DirEntry[str]]:
    """At any depth, and never through a link."""
    waiting = [str(folder)]
    while waiting:
        found = []
        with suppress(OSError):
            # What has gone or can't be listed has nothing to show.
            found = sorted(os.scandir(waiting.pop()), key=lambda entry: entry.name)
        for entry in found:
            yield entry
            if entry.is_dir(follow_symlinks=False) and enter(Path(entry.path)):
                waiting.append(entry.path)


def is_private(entry: os.DirEntry[str]) -> bool:
    """It holds credentials by convention, or is a socket, a pipe or a device."""
    if entry.is_dir(follow_symlinks=False):
        return entry.name in SENSITIVE_FOLDERS
    if SENSITIVE_FILE.fullmatch(entry.name):
        # A link called .env may lead to a venv.
        return Path(entry.path).is_file() or not entry.is_symlink()
    return not (entry.is_file(follow_symlinks=False) or entry.is_symlink())
