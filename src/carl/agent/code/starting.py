"""Making a copy, or going on with the one that is open."""

import hashlib
import os
import time
from pathlib import Path

from carl.agent.code import changes, store
from carl.agent.code.store import Copy
from carl.agent.code.survey import Survey
from carl.handles.data.safe_files import open_regular
from carl.handles.processes.job import Job
from carl.handles.processes.plan import Plan
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context
from carl_core.errors import InputError
from carl_core.files import atomic_path
from carl_core.steps import new_id


def started(context: Context, *, fresh: bool) -> tuple[Copy, bool, list[str]]:
    """The copy, whether it was there already, and notes on what it leaves out."""
    project = project_of(context)
    if Plan(context, Job(code="")).project is None:
        raise InputError(
            "carl.code.no_project",
            f"{project} holds far more than a project.",
            "Go to the project's folder, or make one with `carl project init FOLDER`.",
        )
    with store.tidied(project):
        earlier = store.open_one(context, store.visible(context))
        repeated = earlier and context.call_id and earlier.call_id == context.call_id
        if earlier and (repeated or (not fresh and changes.of(earlier).kinds)):
            return earlier, True, []
        survey = Survey(context, project)
        if earlier and not fresh and _is_current(earlier, survey):
            return earlier, True, survey.left_out.notes()
        return _made(context, project, survey), False, survey.left_out.notes()


def _is_current(copy: Copy, survey: Survey) -> bool:
    return (survey.names, survey.lent) == (sorted(copy.originals), copy.lent) and all(
        changes.digest_of(Path(copy.project, name)) == it for name, it in copy.originals.items()
    )


def _made(context: Context, project: Path, survey: Survey) -> Copy:
    who = context.principal
    copy = Copy(
        new_id()[:8], str(project), who.session, who.label, context.call_id, 0, {}, survey.lent
    )
    with atomic_path(copy.folder) as folder:
        both = [folder / copy.files.name, folder / copy.base.name]
        for each in both:
            each.mkdir(parents=True)
        for name in survey.folders:
            (both[0] / name).mkdir(exist_ok=True)
        for name in survey.names:
            context.poll()
            try:
                copy.originals[name] = copied(project / name, [each / name for each in both])
            except InputError:
                survey.left_out.add("unreadable", name)
        copy.created_at = time.time()
        copy.save(folder)
    return copy


def copied(source: Path, targets: list[Path]) -> str:
    """Returns the digest of what was written."""
    with open_regular(source) as file:
        data, mode = file.read(), os.fstat(file.fileno()).st_mode
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
        target.chmod(mode & 0o777 | 0o600)
    return hashlib.sha256(data).hexdigest()
