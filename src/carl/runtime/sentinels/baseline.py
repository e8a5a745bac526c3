"""A project as it was before a session's first step."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from carl.runtime.project import CONFIG_NAME
from carl.runtime.sentinels.roles import TEST_FOLDERS, Role, role_of
from carl_core.errors import InputError
from carl_core.hashing import hash_file
from carl_core.paths import real

MOST_ENTRIES = 20_000
HASHED_FOR_GRADERS = 256 << 20
HASHED_FOR_THE_REST = 32 << 20
KEPT_AS_TEXT = 16 << 20
CLOCK_TICK = 0.02
"""A file's times come from a coarser clock than `time.time`."""
GRADERS = ("test", "test_config", "eval")

_MAY_HOLD_TESTS = re.compile(r"(?i).*(test|check|spec).*\.py")
_HOLDS_TESTS = re.compile(r"(?m)^class \w+\(.*TestCase\b|^def test_.*\n(?:[ \t].*\n|\n)*? +assert ")

Change = Literal["added", "edited", "deleted"]


@dataclass
class Listing:
    files: dict[str, os.stat_result] = field(default_factory=dict)
    whole_folders: set[str] = field(default_factory=set)
    complete: bool = True


def listing(project: Path) -> Listing:
    """Shallow folders and those of tests come first, and links are not followed."""
    found, waiting, seen = Listing(), deque([""]), 0
    while waiting and seen < MOST_ENTRIES:
        folder = waiting.popleft()
        # One folder of a million rows' files must leave room for the others.
        room = min(MOST_ENTRIES - seen, MOST_ENTRIES // 4)
        try:
            with os.scandir(project / folder) as opened:
                entries = [entry for entry, _ in zip(opened, range(room + 1), strict=False)]
            for entry in entries[:room]:
                name = f"{folder}/{entry.name}".lstrip("/")
                if not entry.is_dir(follow_symlinks=False):
                    found.files[name] = entry.stat(follow_symlinks=False)
                elif not _is_passed_over(entry):
                    urgent = not TEST_FOLDERS.isdisjoint(name.split("/"))
                    (waiting.appendleft if urgent else waiting.append)(name)
        except (PermissionError, FileNotFoundError):
            found.complete = False
            continue
        seen += len(entries)
        if len(entries) <= room:
            found.whole_folders.add(folder)
        found.complete &= len(entries) <= room
    found.complete &= not waiting
    return found


def _is_passed_over(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in ("__pycache__", "node_modules"):
        return True
    return Path(folder.path, "pyvenv.cfg").exists()


@dataclass
class Baseline:
    project: str
    time: float
    files: dict[str, list[Any]]
    """By relative path: size, mtime, ctime, and a digest if there was room for one."""
    whole_folders: list[str]
    complete: bool
    texts: dict[str, str]
    """Of the tests and their configs, to tell an edit from an addition."""
    settings: dict[str, Any]
    """From carl.yaml: how a model was to be judged."""
    judges: list[str]
    """The files that those settings name."""
    modules: list[str] = field(default_factory=list)
    """Files of tests whose names don't say so."""

    def role(self, name: str) -> Role | None:
        return "test" if name in self.modules else role_of(name)

    @property
    def had_tests(self) -> bool:
        return any(self.role(name) == "test" for name in self.files)

    def pytest_settings(self) -> list[str]:
        """pytest's section of each config file at the top of the project."""
        section = r"(?ms)^\[(?:tool[.:])?pytest[^\n]*\n(.*?)(?=^\[|\Z)"
        tops = (text for name, text in self.texts.items() if "/" not in name)
        return [found for text in tops for found in re.findall(section, text)]

    def pytest_list(self, key: str) -> list[str]:
        value = rf"(?m)^{key} *= *(\[[^\]]*|.*(?:\n[ \t]+.*)*)"
        found = re.search(value, "\n".join(self.pytest_settings()))
        return re.findall(r"[\w./*?-]+", re.sub("#.*", "", found[1])) if found else []

    def is_untouched(self, name: str) -> bool:
        """Not even changed and put back."""
        path = Path(self.project, name)
        return os.path.lexists(path) and _stamp(path.lstat()) == self.files[name][:3]

    def resolved(self, setting: object) -> Path | None:
        """The file or folder that a setting of the project's names, if it names one."""
        if setting is None or "\0" in (name := file_named(setting)):
            return None
        return real(Path(self.project, os.path.expanduser(name)))  # noqa: PTH111

    def meaning(self, setting: object) -> tuple[Path | None, str]:
        return self.resolved(setting), str(setting).removeprefix(file_named(setting))

    def change(self, name: str) -> Change | None:
        path, then = Path(self.project, name), self.files.get(name)
        if not os.path.lexists(path):
            return "deleted" if then else None
        now = path.lstat()
        if then is None:
            listed = name.rpartition("/")[0] in self.whole_folders and not path.is_dir()
            return "added" if listed or now.st_ctime > self.time - CLOCK_TICK else None
        if then[3] is None:
            return None if _stamp(now) == then[:3] else "edited"
        same = now.st_size == then[0] and _digest(path, Path(self.project)) == then[3]
        return None if same else "edited"

    def relative(self, path: str | Path) -> str | None:
        inside = Path(path).is_relative_to(self.project)
        return Path(path).relative_to(self.project).as_posix() if inside else None


def take(project: Path) -> Baseline:
    began, found = time.time(), listing(project)
    settings = _settings(project)
    judges = sorted(set(_judges(project, settings)))
    found.files |= {name: (project / name).lstat() for name in judges}
    room = {True: HASHED_FOR_GRADERS, False: HASHED_FOR_THE_REST}
    files, texts, text_room = {}, {}, KEPT_AS_TEXT
    for name, status in sorted(found.files.items(), key=lambda item: item[1].st_size):
        role = "eval" if name in judges else role_of(name)
        # Opening a small file costs as much as reading a larger one.
        room[role in GRADERS] -= max(status.st_size, 8192)
        digest = _digest(project / name, project) if room[role in GRADERS] >= 0 else None
        files[name] = [*_stamp(status), digest]
        wanted = role == "test_config" or (role == "test" and name.endswith(".py"))
        if wanted and digest and stat.S_ISREG(status.st_mode) and status.st_size <= text_room:
            text_room -= status.st_size
            texts[name] = text_of(project / name)
    folders = sorted(found.whole_folders)
    then = Baseline(str(project), began, files, folders, found.complete, texts, settings, judges)
    patterns = then.pytest_list("python_files")
    for name, (size, _, _, digest) in then.files.items():
        file = name.rpartition("/")[2]
        named = any(fnmatchcase(file, pattern) for pattern in patterns)
        if (named or _MAY_HOLD_TESTS.fullmatch(file)) and digest and size <= text_room:
            text = text_of(project / name) if role_of(name) == "code" else ""
            if text and (named or _HOLDS_TESTS.search(text)):
                text_room -= size
                texts[name] = text
                then.modules.append(name)
    return then


def text_of(path: Path) -> str:
    """A link may lead out of the project, and a pipe may never end, so neither has any."""
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(KEPT_AS_TEXT)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(path: Path, project: Path) -> str | None:
    target = real(path)
    if not (target.is_relative_to(project) and target.is_file()):
        return f"to {target}"
    try:
        return hash_file(target)
    except (PermissionError, FileNotFoundError):
        # Its size and times are compared instead.
        return None


def _settings(project: Path) -> dict[str, Any]:
    file = project / CONFIG_NAME
    if not (file.is_file() and real(file).is_relative_to(project)):
        return {}
    from carl.runtime.yaml_file import read_yaml

    try:
        config = read_yaml(file).value
    except InputError as error:
        # Mending it may be the task.
        return {"unreadable": error.code}
    blocks = config if isinstance(config, dict) else {}
    found = {
        f"{block}.{key}": value
        for block in ("data", "eval")
        if isinstance(blocks.get(block), dict)
        for key, value in blocks[block].items()
        if value is not None
    }
    training = blocks.get("training")
    stages = training.get("stages") if isinstance(training, dict) else None
    for block in (training, *(stages if isinstance(stages, list) else ())):
        if isinstance(block, dict) and (rewards := block.get("rewards")):
            # With no scorer, the first of these may judge the run.
            listed = rewards if isinstance(rewards, list) else [rewards]
            found["rewards"] = [*found.get("rewards", ()), *listed]
    retain = found.pop("eval.retain", None)
    retain = retain.get("data") if isinstance(retain, dict) else retain
    return found | ({"eval.retain.data": retain} if retain else {})


def file_named(setting: object) -> str:
    """Without a scorer's `:function`, or a sheet's `#name`."""
    file, _, function = str(setting).rpartition(":")
    return file if function and file.endswith(".py") else str(setting).partition("#")[0]


def _judges(project: Path, settings: dict[str, Any]) -> Iterator[str]:
    for key in ("data.eval", "data.eval_ids", "eval.retain.data", "eval.scorer"):
        if key not in settings or "\0" in (name := file_named(settings[key])):
            continue
        written = project / os.path.expanduser(name)  # noqa: PTH111 - this one never raises
        for path in {Path(os.path.normpath(written)), real(written)}:
            if not (real(path).is_relative_to(project) and project in path.parents):
                continue
            inside = [path / each for each in listing(path).files] if path.is_dir() else [path]
            yield from (each.relative_to(project).as_posix() for each in inside if each.is_file())
