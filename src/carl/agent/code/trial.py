"""One test run. It is on a stage, a copy of the copy, so that nothing the tests write is kept."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from carl.agent.clipping import clip
from carl.agent.code import changes, runner, store
from carl.agent.code.starting import copied
from carl.agent.code.store import Copy
from carl.agent.code.survey import is_never_copied
from carl.handles.processes import running
from carl.handles.processes.job import Job, Limits, StandIn
from carl.handles.processes.plan import Plan
from carl.handles.processes.supervisor import folders
from carl.handles.processes.walking import entries
from carl.runtime.operation import Context, Event, Use
from carl.runtime.sentinels import commands, roles
from carl.runtime.sentinels import store as requirements
from carl_core.files import locked
from carl_core.paths import real

LONGEST_OUTPUT = 12_000


def _job(context: Context, copy: Copy, given: Mapping[str, Any], stage: Path) -> Job:
    project = Path(copy.project)
    required = requirements.required(copy.session).get("tests") if copy.session else None
    lent = (project / name for name in runner.lent_now(copy))
    job = Job(
        given["argv"] or required or runner.default_command(copy, [*changes.of(copy).digests]),
        read=given["read"],
        sandbox=True,
        timeout=given["timeout"],
        limits=Limits(memory_mb=given["memory_mb"]),
        stand_in=StandIn(stage, [*lent]),
    )
    root = project if Plan(context, job).sandboxed else stage
    return replace(job, env=runner.variables(copy, root))


def effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    copy = store.find(context, given["copy"])
    yield Use("read", Path(copy.project), screened=True)
    # There is no stage yet, and the policy knows its files by their places in the project.
    yield from running.effects(context, _job(context, copy, given, Path(copy.project)))
    yield Use("write")


def run(context: Context, folder: Path, given: Mapping[str, Any]) -> tuple[str, Copy]:
    """Returns what it printed, and the copy with the run in its record."""
    with ExitStack() as stack:
        # The copy can be read, edited and tested again while this run goes on.
        with store.held(folder) as copy:
            stage = stack.enter_context(_stage(copy))
            job = _job(context, copy, given, stage)
            staged = _fill(context, copy, stage, mounts=Plan(context, job).sandboxed)
        context.emit(Event("activity", f"Running the tests in copy {copy.id}"))
        result = running.run(context, job)
        judging = (name for name in staged if _bears_on_the_run(name))
        altered = [name for name in judging if changes.digest_of(stage / name) != staged[name]]
    with store.held(folder) as copy:
        copy.test = {
            "step": context.chain.parent,
            "digest": changes.digest_of_all(staged),
            "command": asdict(commands.of({}, result, None)),
            "altered": altered,
            **{key: result[key] for key in ("status", "reason", "seconds", "sandboxed")},
        }
        copy.save()
    printed = "\n".join(filter(None, (result[each]["preview"] for each in running.STREAMS)))
    return clip(printed.replace(f"{stage}/", ""), LONGEST_OUTPUT), copy


def _bears_on_the_run(name: str) -> bool:
    is_code = Path(name).suffix in roles.CODE or roles.role_of(name) == "test_config"
    return is_code or bool(roles.EXPECTED.search(name))


@contextmanager
def _stage(copy: Copy) -> Iterator[Path]:
    for left in copy.folder.glob("stage-*"):
        # One that is locked is in use, one that has gone just was, and any other's run was killed.
        with suppress(BlockingIOError, FileNotFoundError), locked(left, wait=False):
            folders.remove(str(left))
    holder = Path(tempfile.mkdtemp(prefix="stage-", dir=copy.folder))
    with locked(holder):
        try:
            (stage := holder / Path(copy.project).name).mkdir()
            yield stage
        finally:
            folders.remove(str(holder))


def _folders(context: Context, copy: Copy) -> Iterator[str]:
    for entry in entries(copy.files, lambda folder: not is_never_copied(folder.name)):
        name = os.path.relpath(entry.path, copy.files)
        own = entry.is_dir(follow_symlinks=False) and not is_never_copied(name)
        if own and not (copy.lends(name) or changes.is_withheld(context, copy, f"{name}/any file")):
            yield name


def _fill(context: Context, copy: Copy, stage: Path, *, mounts: bool) -> dict[str, str]:
    """Returns the digests of the files that were put there."""
    project = Path(copy.project)
    for name in _folders(context, copy):
        (stage / name).mkdir(parents=True, exist_ok=True)
    names = (n for n in changes.of(copy).digests if not changes.is_withheld(context, copy, n))
    staged = {name: copied(copy.files / name, [stage / name]) for name in names}
    for name in runner.lent_now(copy):
        source, place = project / name, stage / name
        if real(source.parent) != source.parent:
            continue  # A folder above it has become a link, which the copy knows nothing of.
        place.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            # One that leads into the project must lead into the copy.
            near = (target := real(source)).is_relative_to(project)
            place.symlink_to(os.path.relpath(target, source.parent) if near else target)
        elif not mounts:
            place.symlink_to(source)
    return staged
