"""Files into a process's scratch folder, and out of it."""

import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from carl.handles.data.opening import new_file
from carl.handles.processes import walking
from carl.handles.processes.job import invalid
from carl.handles.processes.plan import Plan
from carl.runtime.project import user_state
from carl_core.paths import real

MOST_KEPT = 100
MOST_KEPT_MB = 1024


def fill(scratch: Path, plan: Plan) -> None:
    room = (plan.limits.disk_mb or float("inf")) * 2**20
    try:
        for name, source in plan.copies:
            for path in _contents(source, scratch.parent, plan):
                room -= path.lstat().st_size
                if room < 0:
                    raise invalid(
                        f"The files come to more than {plan.limits.disk_mb} MB.",
                        "Raise --disk-mb, or show them with --read instead of copying them.",
                    )
                _copy(path, scratch / name / path.relative_to(source))
        for name, text in plan.job.written.items():
            _write(scratch, name, text)
    except (FileExistsError, NotADirectoryError) as error:
        raise invalid(
            f"Two of the files would be at {Path(error.filename).relative_to(scratch)}.",
            "Rename one, or hand over the folder that holds both.",
        ) from error


def _contents(source: Path, own: Path, plan: Plan) -> list[Path]:
    """As the sandbox would show it: without what is private."""
    left_out = {user_state().resolve(), own}

    def enter(folder: Path) -> bool:
        return folder not in left_out

    found = [source]
    for entry in walking.entries(source, enter):
        if walking.is_private(entry) or plan.excludes("read", Path(entry.path)):
            left_out.add(Path(entry.path))
        elif enter(path := Path(entry.path)):
            found.append(path)
    return found


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
    else:
        target.touch(exist_ok=False)
        shutil.copyfile(source, target)
        target.chmod(source.stat().st_mode & 0o777 | 0o600)


def _write(scratch: Path, name: str, text: str) -> None:
    """It may take the place of a copy, which is how a model's file goes into a project's tests."""
    target = scratch / name
    if real(target) != target or target.is_dir():
        raise invalid(f"'{name}' is a folder, or leads through a link.", "Choose another name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8", errors="replace")
    target.chmod(0o700 if text.startswith("#!") else 0o600)


def take(scratch: Path, patterns: list[str]) -> tuple[dict[str, Path], list[str]]:
    """The files that were asked for, moved to CARL's state; and why any weren't."""
    taken: dict[str, Path] = {}
    unmatched, faults, room = set(patterns), [], MOST_KEPT_MB << 20
    walked = walking.entries(scratch, lambda folder: True)
    for entry in walked if patterns and not scratch.is_symlink() else ():
        name = str(Path(entry.path).relative_to(scratch))
        matched = {each for each in patterns if _matches(name, each)}
        # A link would be followed out here, where there is no sandbox.
        if not matched or not entry.is_file(follow_symlinks=False):
            continue
        unmatched -= matched
        room -= entry.stat().st_size
        if len(taken) == MOST_KEPT or room < 0:
            return taken, [f"At most {MOST_KEPT} files and {MOST_KEPT_MB} MB are kept."]
        target = new_file()
        try:
            shutil.copyfile(entry.path, target)
            taken[name] = target
        except OSError as error:
            target.unlink()
            faults.append(f"{name} was not kept: {error.strerror}.")
    return taken, faults + [f"It left no file like '{each}'." for each in sorted(unmatched)]


def _matches(name: str, pattern: str) -> bool:
    pattern = os.path.normpath(pattern).replace("**/", "*")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
