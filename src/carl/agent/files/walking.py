"""A folder's files, shallow ones first, less what may not be read or isn't worth reading."""

import os
import stat
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from carl.agent.files.confinement import blaming_links, must_exist, shown
from carl.agent.files.globs import Glob
from carl.handles.data.safe_files import open_folder_of
from carl.runtime.access.places import SENSITIVE_FILE, SENSITIVE_FOLDERS, Places, project_of
from carl.runtime.operation import Context, Use
from carl_core.errors import InputError, Refused

SECONDS = 10
MOST_IN_A_FOLDER = 100_000
PASSED_OVER = {".git", ".hg", ".svn", ".carl", ".venv", ".tox", ".nox", ".cache", "node_modules"}
PASSED_OVER |= {"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}
PASSED_OVER |= {".ipynb_checkpoints", "site-packages"}
MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def is_sensitive(parts: Sequence[str]) -> bool:
    """By name alone, so that it holds outside a project and in an archive too."""
    in_folder = any(part.casefold() in SENSITIVE_FOLDERS for part in parts)
    return in_folder or any(map(SENSITIVE_FILE.fullmatch, parts[-1:]))


class Found(NamedTuple):
    path: Path
    size: int


class LeftOut:
    """What was passed over, and why."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, why: str, name: str = "") -> None:
        self._names[why].append(name)

    def notes(self) -> list[str]:
        return [f"Left out, as {why}: {some(names)}." for why, names in self._names.items()]


def some(names: Sequence[str], most: int = 3) -> str:
    if not any(names):
        return f"{len(names):,}"
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


class Walk:
    def __init__(
        self, context: Context, root: Path, glob: Glob | None = None, depth: int | None = None
    ) -> None:
        self._context, self._root, self._glob, self._depth = context, root, glob or Glob(), depth
        self._places = Places(project_of(context))
        self._place = self._places.of(root)
        self.left_out = LeftOut()
        self.complete = True

    def __iter__(self) -> Iterator[Found]:
        with blaming_links(self._context, self._root):
            must_exist(self._context, self._root)
        if not stat.S_ISDIR((status := self._root.lstat()).st_mode):
            # It was named, so the gate has judged it.
            yield Found(self._root, status.st_size)
            return
        waiting: deque[tuple[str, ...]] = deque([()])
        deadline = time.monotonic() + SECONDS
        while waiting:
            above = waiting.popleft()
            for name, status in self._entries(above):
                self._context.poll()
                if time.monotonic() > deadline:
                    self.complete = False
                    return
                parts = (*above, name)
                if stat.S_ISDIR(status.st_mode):
                    if name not in PASSED_OVER and len(parts) != self._depth:
                        waiting.append(parts)
                elif self._is_shown(parts, status):
                    yield Found(self._root.joinpath(*parts), status.st_size)

    def _entries(self, parts: Sequence[str]) -> list[tuple[str, os.stat_result]]:
        folder = self._root.joinpath(*parts)
        if parts and not self._may_enter(folder):
            return []
        try:
            with blaming_links(self._context, folder):
                entries = _scan(folder)
        except OSError as error:
            if not parts:
                message = f"Can't look in {shown(self._context, folder)}: {error.strerror}."
                raise InputError("carl.file.unreadable", message, "Check its mode.") from error
            self._leave("unreadable", folder)
            return []
        self.complete &= len(entries) < MOST_IN_A_FOLDER
        is_environment = any(name in MARKS_AN_ENVIRONMENT for name, _ in entries)
        return [] if parts and is_environment else entries

    def _may_enter(self, folder: Path) -> bool:
        place = self._places.of(folder)
        # A copy for code work lies in the state, and is then itself the project.
        if place == "state" and self._places.of(project_of(self._context)) != "state":
            return False
        if folder.name.casefold() in SENSITIVE_FOLDERS:
            self._leave("sensitive", folder)
            return False
        try:
            if place not in (self._place, self._places.of(folder.parent)):
                self._context.require(Use("read", folder, screened=True))
        except Refused:
            self.left_out.add("withheld by the policy")
            return False
        return True

    def _is_shown(self, parts: Sequence[str], status: os.stat_result) -> bool:
        is_link = stat.S_ISLNK(status.st_mode)
        if not (is_link or self._glob.matches(parts)):
            return False
        path, excludes = self._root.joinpath(*parts), self._context.excludes
        if is_link:
            self._leave("links, which are never followed", path)
        elif self._place == "sensitive" or is_sensitive(parts):
            self._leave("sensitive", path)
        elif excludes and excludes(Use("read", path)):
            self.left_out.add("withheld by the policy")
        elif not stat.S_ISREG(status.st_mode):
            self._leave("pipes or devices", path)
        else:
            return True
        return False

    def _leave(self, why: str, path: Path) -> None:
        self.left_out.add(why, shown(self._context, path))


def _scan(folder: Path) -> list[tuple[str, os.stat_result]]:
    """Opened a part at a time, so that a link swapped in above it leads nowhere."""
    with open_folder_of(folder / "any") as way:
        descriptor = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=way)
    found = []
    try:
        with os.scandir(descriptor) as entries:
            for entry in islice(entries, MOST_IN_A_FOLDER):
                try:
                    found.append((entry.name, entry.stat(follow_symlinks=False)))
                except FileNotFoundError:
                    continue  # Deleted since it was listed.
    finally:
        os.close(descriptor)
    return sorted(found)
