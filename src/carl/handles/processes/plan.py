"""How a job will run on this machine, and the effects that follow from that."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from carl.handles.processes import installs, sandbox
from carl.handles.processes.job import CODE_FILE, Job, Limits, invalid, is_passable, shell_string
from carl.runtime import children
from carl.runtime.access.places import project_of
from carl.runtime.operation import UNCONFINED, Context, Effect, Use
from carl.runtime.project import user_state
from carl_core.errors import InputError
from carl_core.paths import real
from carl_core.redaction import excerpt

NOT_ISOLATED = {
    "network": "reach the network",
    "files": "read and change every file that you can",
    "state": "read and change CARL's keys, secrets, policy and ledger",
    "processes": "signal your other processes and use their sockets",
}


class Plan:
    """Making one touches nothing, so the gate can be asked before any path is looked at."""

    def __init__(self, context: Context, job: Job) -> None:
        self.context, self.job = context, job
        is_agent = context.principal.is_agent
        self.wants_sandbox = is_agent or bool(job.written) if job.sandbox is None else job.sandbox
        self.confined = self.wants_sandbox or is_agent
        """It gets limits, a home in the scratch folder, and only harmless variables."""
        self.argv = list(job.argv or [sys.executable, CODE_FILE])
        self.limits: Limits = job.limits.or_defaults(job.timeout) if self.confined else job.limits
        self.reads, self.writes = ([*map(self._real, each)] for each in (job.read, job.write))
        self.copies = [(self._absolute(each).name, self._real(each)) for each in job.files]

    def _absolute(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.context.cwd / os.path.expanduser(path)))  # noqa: PTH111

    def _real(self, path: str | Path) -> Path:
        return real(self._absolute(path))

    @cached_property
    def project(self) -> Path | None:
        """As the sandbox shows it."""
        return self._project if self.job.shows_project else None

    @cached_property
    def _project(self) -> Path | None:
        """Or else the current folder, unless that would lay open the home or all of /tmp."""
        folder = project_of(self.context).resolve()
        wide = [Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path("/usr")]
        if any(each.is_relative_to(folder) for each in wide) or _is_off_limits(folder):
            return None
        return folder

    @cached_property
    def bubblewrap(self) -> sandbox.Bubblewrap:
        if not self.wants_sandbox:
            return sandbox.Bubblewrap(problem="no sandbox was asked for")
        return sandbox.find([self._project] if self._project else [])

    @property
    def sandboxed(self) -> bool:
        return bool(self.bubblewrap.command)

    @cached_property
    def cwd(self) -> Path | None:
        """None is the scratch folder."""
        job, here = self.job, self.context.cwd.resolve()
        if job.stand_in:
            return self.project if self.sandboxed else job.stand_in.folder
        if job.cwd is not None:
            return self._real(job.cwd)
        if job.written or job.files or job.keep:
            return None
        return here if not self.sandboxed or self._in_shown_folder(here) else None

    def _in_shown_folder(self, path: Path) -> bool:
        shown = filter(None, [self.project, *self.reads, *self.writes])
        return any(path.is_relative_to(each) for each in shown)

    @cached_property
    def environment(self) -> dict[str, str]:
        found = children.environment(self.context, strict=self.confined)
        if self.confined:
            # So that `python` and `carl` are found even if CARL's venv isn't active.
            own = str(Path(sys.executable).parent)
            found["PATH"] = os.pathsep.join(dict.fromkeys([*os.get_exec_path(found), own]))
        if self.confined and not self.sandboxed:
            # Its home has moved, and a `carl` that it runs must still answer to these rules.
            found["CARL_HOME"] = str(user_state())
        return found | dict(self.job.env)

    @cached_property
    def program(self) -> Path:
        """Relative, if it is one of the files that the job brings."""
        name = self.argv[0]
        if os.sep not in name:
            folders = [str(self._absolute(each)) for each in os.get_exec_path(self.environment)]
            if found := shutil.which(name, path=os.pathsep.join(folders)):
                return Path(found)
            raise self._no_program()
        path = Path(os.path.normpath(name))
        brought = [*self.job.written, *(copy for copy, _ in self.copies)]
        if self.cwd is None and any(path.is_relative_to(each) for each in brought):
            return path
        return self._absolute((self.cwd or self.context.cwd) / os.path.expanduser(name))  # noqa: PTH111

    def _no_program(self) -> InputError:
        name = self.argv[0]
        if len(self.argv) == 1 and re.search(r"[\s|;&<>]", name):
            return shell_string(name)
        return InputError(
            "carl.process.no_program",
            f"There is no program '{excerpt(name, 200)}' that can be run.",
            "Check its name, that it is on PATH or the path is right, and that it is executable.",
        )

    @cached_property
    def sight(self) -> sandbox.Sight:
        """Without the program itself, if that lies somewhere else."""
        sight = sandbox.Sight()
        sight.show_programs(installs.system())
        folders = [*map(Path, os.get_exec_path()), Path(sys.executable).parent, self.program.parent]
        folders += [each / "bin" for each in self.job.stand_in.lent] if self.job.stand_in else []
        for folder in filter(Path.is_absolute, dict.fromkeys(folders)):
            if parts := list(installs.python_behind(folder)):
                sight.show_programs(parts)
                for name in ("python", "python3"):
                    sight.follow(folder / name)
        sight.show_programs(installs.carls_sources())
        for path in filter(None, [self.project, *self.reads]):
            sight.show(path, "read")
        for path in self.writes:
            sight.show(path, "write")
        for given in [*self.job.read, *self.job.write, self.context.cwd]:
            sight.follow(self._absolute(given))
        return sight

    def effects(self, *, outlives_call: bool = False) -> Iterator[Use]:
        job = self.job
        for path in [*self.reads, *(source for _, source in self.copies)]:
            yield Use("read", path, screened=True)
        for path in self.writes:
            yield Use("write", path, screened=True)
        if job.cwd is not None:
            yield Use("read", self.cwd, screened=True)
        yield from (Use("read", path) for path in self._named_files())
        if job.secrets:
            yield Use("secret")
        # Looked for first, so that nobody is asked to approve what can't be run.
        program = self.program
        if not self.sandboxed:
            yield UNCONFINED
        else:
            if self.project:
                yield Use("read", self.project, screened=True)
            if program.is_absolute() and not self.sight.shows(path := self._real(program)):
                yield Use("read", path)
        named = program.is_absolute() and job.argv and os.sep in job.argv[0]
        yield Use("exec", program if named else None, seconds=job.timeout * outlives_call)

    def _named_files(self) -> Iterator[Path]:
        """Such as the script in `sh job.sh`, so that an approval shows it and lapses with it."""
        for word in self.job.argv[1:] if self.cwd else ():
            path = self._real((self.cwd or Path()) / word) if is_passable(word) else None
            # Elsewhere, a sandbox shows only what was declared, and with none all is in reach.
            in_reach = path and self.project and path.is_relative_to(self.project)
            if path and in_reach and os.path.isfile(path):  # noqa: PTH113 - too long a name is no error
                yield path

    def excludes(self, effect: Effect, path: Path) -> bool:
        """A rule on all that a folder may hold, such as `gold/*`, counts for the folder."""
        if not (excludes := self.context.excludes):
            return False
        return excludes(Use(effect, path)) or (
            path.is_dir() and excludes(Use(effect, path / "any file"))
        )

    def check(self) -> None:
        if self.program.is_absolute() and not shutil.which(self.program):
            raise self._no_program()
        shown = [*self.reads, *self.writes]
        for path in [*shown, *(source for _, source in self.copies)]:
            if not path.exists():
                raise invalid(f"There is no {path}.", "Check the path, or create it first.")
            if not (path.is_file() or path.is_dir()) or _is_off_limits(path):
                raise invalid(
                    f"{path} is not something that a process can be given.",
                    "Name ordinary files and folders, outside CARL's state.",
                )
        if self.cwd and not self.cwd.is_dir():
            raise invalid(f"There is no folder {self.cwd}.", "Check --cwd.")
        if self.sandboxed:
            self._check_sandbox()

    def _check_sandbox(self) -> None:
        if self.cwd and not self._in_shown_folder(self.cwd):
            raise invalid(f"The sandbox doesn't show {self.cwd}.", "Add it with --read.")
        if self.program.is_absolute():
            if _is_off_limits(self.program.resolve()):
                raise self._no_program()
            self.sight.show_programs([self.program])
        own = [each.resolve() for each in installs.carls_own()]
        for path in self.writes:
            top = self.project if self.project and path.is_relative_to(self.project) else "/"
            if {*sandbox.PROTECTED} & {*path.relative_to(top).parts} or any(
                map(path.is_relative_to, own)
            ):
                raise invalid(
                    f"{path} stays read-only in the sandbox.",
                    "That goes for .carl/, .git/ and CARL's own install. Write somewhere else.",
                )

    def warning(self) -> dict[str, str] | None:
        if self.sandboxed or not self.confined:
            return None
        *some, last = NOT_ISOLATED.values()
        fix = " On Linux, install bubblewrap and allow user namespaces." * self.wants_sandbox
        return {
            "code": "carl.process.not_isolated",
            "message": f"The process is not isolated, since {self.bubblewrap.problem}. It can "
            f"{', '.join(some)}, and {last}. Its limits still apply.{fix}",
        }


def _is_off_limits(path: Path) -> bool:
    closed = [user_state().resolve(), Path("/proc"), Path("/sys")]
    return path in (Path("/"), Path("/dev")) or any(map(path.is_relative_to, closed))
