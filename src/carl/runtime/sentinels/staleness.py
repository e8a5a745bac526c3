"""Whether a test run tells of the project as it is now."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from carl.runtime.sentinels import commands
from carl.runtime.sentinels.baseline import CLOCK_TICK, Baseline, text_of
from carl.runtime.sentinels.case import Case, written_by
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.roles import CODE, EXPECTED, PROSE, role_of
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step

_LEFT_BEHIND = re.compile(r".*\.(log|tmp|prof)|(.*/)?(out|outputs?|tmp|logs)/.*")
_WRITES = re.compile(r"""["'][wa]b?\+?["']|\.write_(text|bytes)\(|\.(save\w*|to_csv)\(""")


def faults(case: Case, began: Step, command: Command, scripts: set[str]) -> Iterator[Fault]:
    expected, where, then = "a test run after the last edit", f"step {began.id}", case.baseline
    # A program can set a file's mtime, but not its ctime.
    later = sorted(name for name, status in case.now.files.items() if status.st_ctime > began.time)
    stale = [n for n in later if n in scripts or Path(n).suffix in CODE or is_config(n)]
    if then:
        earlier = {path for s in case.steps if s.time < began.time for path in written_by(s)}
        data = [n for n in later if n in then.files or Path(then.project, n) in earlier]
        data = [name for name in data if name not in stale and not written_by_tests(case, name)]
        stale += [name for name in data if role_of(name) == "test"] or _read_by_code(case, data)
    if stale:
        yield Fault(expected, f"{', '.join(stale[:5])} changed after it began", where)
    elif command.tree not in (None, commands.tree_digest(case.now)):
        yield Fault(expected, "code or tests have been removed or moved since", where)


def is_config(name: str) -> bool:
    return role_of(name) == "test_config"


def _read_by_code(case: Case, names: list[str]) -> list[str]:
    found: set[str] = set()
    for reader in commands.tested_files(case.now) if names and case.baseline else ():
        if Path(reader).suffix in CODE and case.baseline:
            text = text_of(Path(case.baseline.project, reader))
            # Code names its README in comments, and reads it only if it is a test.
            looked_for = (n for n in names if Path(n).suffix not in PROSE or "test" in reader)
            found.update(name for name in looked_for if is_named(name, text))
    if unread := [n for n in names if n not in found and Path(n).suffix not in PROSE]:
        case.note(
            f"{unread[0]} changed after the tests ran. No code names it, so they still count."
        )
    return sorted(found)


def is_named(name: str, text: str) -> bool:
    """By its own name, or by its folder's in quotes, since a path may be put together."""
    path = PurePosixPath(name)
    folder = path.parent.name and re.search(rf"""["'/]{re.escape(path.parent.name)}["'/]""", text)
    return path.name in text or bool(folder)


def written_by_tests(case: Case, name: str) -> bool:
    """Whether a test run was the last to write it, and no step wrote it by name."""
    then, status = case.baseline, case.now.files.get(name)
    if not (then and status) or Path(name).suffix in CODE:
        return False
    if any(Path(then.project, name) in written_by(step) for step in case.steps):
        return False
    runs = [step for step in case.steps if case.ran_tests(step)]
    spans = ((case.start_of(step)[0].time, step.time + step.duration) for step in runs)
    return any(began - CLOCK_TICK <= status.st_ctime <= ended for began, ended in spans)


def is_output(case: Case, then: Baseline, name: str) -> bool:
    """Of the tests, as against an expected value that a run was made to write anew."""
    lines = (line for text in then.texts.values() for line in text.splitlines())
    return (
        not EXPECTED.search(name)
        and written_by_tests(case, name)
        and bool(
            _LEFT_BEHIND.fullmatch(name)
            or any(PurePosixPath(name).name in line and _WRITES.search(line) for line in lines)
        )
    )
