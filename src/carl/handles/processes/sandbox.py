"""Bubblewrap: whether it works here, and what a process inside it sees."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from carl.handles.processes import installs, walking
from carl.runtime.access.places import RULE_FILES
from carl.runtime.operation import Effect
from carl.runtime.project import user_state
from carl_core.paths import real

# Run by root, it would otherwise keep the right to undo its mounts.
ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent")
NO_NESTING = ("--unshare-user", "--disable-userns")
PROTECTED = (".carl", ".git")
PACKAGES = ("node_modules", "site-packages")
"""Large, and their .pem files are public certificates that programs need."""
SHARED_FOLDERS = {"tmp": Path("/tmp"), "shm": Path("/dev/shm")}
"""The sandbox has its own of each, beside the scratch folder."""

Mode = Literal["read", "write", "hide"]


@dataclass(frozen=True)
class Bubblewrap:
    command: tuple[str, ...] = ()
    problem: str | None = None


def find(distrusted: Sequence[Path]) -> Bubblewrap:
    """Never from a folder that an agent could have written to: it is tried before any approval."""
    folders = [
        folder
        for folder in os.get_exec_path()
        if Path(folder).is_absolute()
        and not any(real(folder).is_relative_to(each) for each in distrusted)
    ]
    if not folders or not (program := shutil.which("bwrap", path=os.pathsep.join(folders))):
        return Bubblewrap(problem="bubblewrap is not installed")
    return _probe(program)


@cache
def _probe(program: str) -> Bubblewrap:
    trial = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", program, "--version"]
    # Versions before 0.8, and those installed setuid, can't forbid nesting.
    for command in [(program, *ISOLATION, *NO_NESTING), (program, *ISOLATION)]:
        try:
            tried = subprocess.run(
                [*command, *trial],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={},
                timeout=20,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return Bubblewrap(problem=f"bubblewrap doesn't work here ({error})")
        if tried.returncode == 0:
            return Bubblewrap(command)
    complaint = tried.stderr.decode(errors="replace").strip()[:200]
    return Bubblewrap(problem=f"bubblewrap doesn't work here ({complaint})")


class Sight:
    """The mounts of one sandbox. Every path is real, and but for a stand-in is the same inside."""

    def __init__(self) -> None:
        self._modes: dict[Path, Mode] = {}
        self._links: dict[Path, Path] = {}
        self._users: list[Path] = []
        self._sources: dict[Path, Path] = {}
        self.placeholders: list[Path] = []

    def mode(self, path: Path) -> Mode | None:
        return next((self._modes[at] for at in (path, *path.parents) if at in self._modes), None)

    def shows(self, path: Path) -> bool:
        return self.mode(path) in ("read", "write")

    def follow(self, path: Path) -> None:
        self._links |= installs.links_on_the_way(path)

    def show_programs(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.follow(path)
            if not self.shows(target := path.resolve()):
                self._modes[target] = "read"

    def show(self, path: Path, mode: Mode) -> None:
        """One of the user's files or folders, which `guard` will look through."""
        if self.mode(path) != "write":
            self._modes[path] = mode
        self._users.append(path)

    def guard(self, project: Path | None, excludes: Callable[[Effect, Path], bool]) -> None:
        """Hide what is private, keep CARL's and git's files as they are, and apply the policy."""
        from platformdirs import user_data_path

        states = [user_state(), user_data_path("carl", appauthor=False).resolve()]
        for folder in [*states, Path.home().resolve()]:
            if folder not in self._modes and folder.exists():
                self._restrict(folder, "hide")
        programs = [Path(folder) for folder in os.get_exec_path() if Path(folder).is_dir()]
        for folder in [*installs.carls_own(), *programs]:
            self._restrict(folder.resolve(), "read")
        for folder in self._users:
            if not any(above in self._users for above in folder.parents):
                self._look_through(folder, excludes)
        if project and self.mode(project) == "write":
            for path in filter(Path.is_file, (project / name for name in RULE_FILES)):
                self._restrict(path.resolve(), "read")
            for path in (project / name for name in PROTECTED):
                # If it were missing, the process could make it.
                if not path.is_symlink():
                    self.placeholders.append(path)
                    self._restrict(path, "read")

    def stand_in(self, project: Path, folder: Path, lent: Iterable[Path]) -> None:
        """After `guard`, so that what it hides in the lent folders stays hidden."""
        kept = {it for it in lent if self.shows(it) and real(it) == it}
        for path in [each for each in self._modes if each.is_relative_to(project)]:
            if kept.isdisjoint(path.parents):
                del self._modes[path]
        self._modes |= dict.fromkeys(kept, "read")
        self._modes[project], self._sources[project] = "write", folder

    def _look_through(self, folder: Path, excludes: Callable[[Effect, Path], bool]) -> None:
        def screen(path: Path) -> None:
            if excludes("read", path):
                self._restrict(path, "hide")
            elif excludes("write", path):
                self._restrict(path, "read")

        def enter(path: Path) -> bool:
            bulk = path.name in PACKAGES or path.parts[-2:] == (".git", "objects")
            if self._modes.get(path) == "hide":
                return any(each.is_relative_to(path) for each in self._users)
            return not bulk

        screen(folder)
        for entry in walking.entries(folder, enter):
            if not entry.is_symlink():
                screen(Path(entry.path))
            private = walking.is_private(entry)
            if private or entry.name in PROTECTED:
                target = real(entry.path)
                if os.path.exists(target) and not (private and target in self._users):  # noqa: PTH110
                    self._restrict(target, "hide" if private else "read")

    def _restrict(self, path: Path, mode: Mode) -> None:
        if self.mode(path) not in (("write",) if mode == "read" else ("read", "write")):
            return
        self._modes[path] = mode
        # A folder above it could be renamed, and a copy made in its place. A mount point can't.
        for above in path.parents:
            if self.mode(above) == "write":
                self._modes[above] = "write"

    def arguments(self, folder: Path, scratch: Path) -> Iterator[str]:
        yield from ("--proc", "/proc", "--dev", "/dev")
        for name, place in SHARED_FOLDERS.items():
            yield from ("--bind", str(folder / name), str(place))
        sealed = ["/dev", "/"]
        for path, mode in sorted({**self._modes, scratch: "write"}.items()):
            if mode != "hide":
                source = self._sources.get(path, path)
                yield from ("--bind" if mode == "write" else "--ro-bind", str(source), str(path))
            elif path.is_dir():
                yield from ("--tmpfs", str(path))
                sealed.append(str(path))
            else:
                yield from ("--ro-bind", os.devnull, str(path))
        for link, target in self._links.items():
            if not self.shows(link) and link not in (*SHARED_FOLDERS.values(), Path("/dev")):
                yield from ("--symlink", str(target), str(link))
        # These are kept in memory, which no limit would count.
        for name in sealed:
            yield from ("--remount-ro", name)
