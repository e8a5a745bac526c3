"""The file tools, turned on a copy. A path is the project's own, and so is the policy for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.agent.code import changes, store
from carl.agent.code.store import Copy
from carl.agent.code.survey import is_never_copied
from carl.agent.files import confinement, writing
from carl.agent.files.confinement import inside, rooted
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context, Use
from carl_core.errors import CarlError, InputError, Refused
from carl_core.hashing import hash_value
from carl_core.paths import real

Result = dict[str, Any]
_IN_OUR_WORDS = {
    "`file list`": "`code read` of a folder",
    "`file write`": "`code write`",
    "`file edit`": "`code edit`",
}


def name_of(context: Context, given: str) -> str:
    """From the project's root."""
    return inside(context, given).relative_to(project_of(context)).as_posix()


def must_be_readable(copy: Copy, name: str) -> None:
    if is_never_copied(name) and not copy.lends(name):
        raise Refused(
            "carl.code.left_out",
            f"{name} is no part of a copy, which leaves out secrets, runs, caches and .git.",
            "Do without it, or ask the person.",
        )


@contextmanager
def within(context: Context, copy: Copy, given: str) -> Iterator[tuple[Context, str]]:
    """A context whose project is the copy, and the path as that one takes it."""
    project, name = Path(copy.project), name_of(context, given)
    must_be_readable(copy, name)

    def in_project(use: Use) -> Use:
        return replace(use, path=use.path and project / use.path.relative_to(copy.files))

    def require_lent(use: Use) -> None:
        if use.path and not use.path.is_relative_to(project / name):
            raise Refused("carl.code.left_out", f"That leads out of {name}.", "Give it as a path.")
        context.require(use)

    if copy.lends(name):
        # What is lent is read where it is.
        inner = replace(context, require=require_lent)
    else:
        inner = rooted(context, copy.files)
        inner.cwd = copy.files / real(context.cwd).relative_to(project)
        inner.require = lambda use: context.require(in_project(use))
        if excludes := context.excludes:
            inner.excludes = lambda use: excludes(in_project(use))
    path = os.path.relpath(project / name, real(context.cwd))
    try:
        yield inner, "./" * path.startswith("~") + path
    except CarlError as error:
        error.message = error.message.replace(str(copy.files), copy.project)
        for theirs, ours in _IN_OUR_WORDS.items():
            error.hint = error.hint and error.hint.replace(theirs, ours)
        raise


@contextmanager
def _changing(context: Context, folder: Path, given: str) -> Iterator[tuple[Copy, Context, Path]]:
    with store.held(folder) as copy:
        name = name_of(context, given)
        if copy.applied:
            message = f"Copy {copy.id} has been applied, and stays as it was."
            raise InputError("carl.code.applied", message, "`code start` makes a new one.")
        if copy.lends(name) or any(each.startswith(f"{name}/") for each in copy.lent):
            raise Refused(
                "carl.code.left_out",
                f"{name} is, or holds, data or an environment that a copy can only read.",
                "Write to another path, or ask the person.",
            )
        # A rule on a file holds for its copy. `require` gives the refusal in the policy's words.
        use = Use("write", Path(copy.project, name))
        if context.excludes and context.excludes(use):
            context.require(use)
        with within(context, copy, given) as (inner, path):
            yield copy, inner, inside(inner, path)


def edited(context: Context, folder: Path, given: str, old: str, new: str) -> Result:
    with _changing(context, folder, given) as (copy, inner, path):
        told = {"copy": copy.id, "path": confinement.shown(inner, path)}
        edit, before = hash_value([str(path), old, new]), changes.digest_of(path) or ""
        # After a crash the call is made again, and `old` may still be there, within `new`.
        if copy.edit and copy.edit[0] == edit and copy.edit[1] != before:
            return told | {"diff": "", "notes": ["This very edit was just made, so it was left."]}
        copy.edit = [edit, before]
        copy.save()
        return told | {"diff": writing.edited(inner, path, old, new)["diff"], "notes": []}


def written(context: Context, folder: Path, given: str, text: str | None) -> Result:
    """With no text, it is deleted."""
    with _changing(context, folder, given) as (copy, inner, path):
        told = {"copy": copy.id, "path": confinement.shown(inner, path)}
        copy.edit = None
        copy.save()
        if text is not None:
            done = writing.written(inner, path, text, force=True)
            return told | {"size": done["size"], "replaced": done["replaced"], "deleted": False}
        if path.relative_to(copy.files).as_posix() not in copy.originals:
            confinement.must_exist(inner, path)
        confinement.must_not_be_folder(inner, path)
        path.unlink(missing_ok=True)
        return told | {"size": 0, "replaced": False, "deleted": True}
