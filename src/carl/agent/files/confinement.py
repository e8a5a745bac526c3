"""The file tools stay inside the project and follow no link, whoever is asking."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from carl.handles.data.safe_files import open_regular
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError, Refused, nearest
from carl_core.paths import real

LONGEST_PATH = 4096


def inside(context: Context, given: str | Path) -> Path:
    """The path in full. Links that lead to the project itself, as /tmp may, are followed."""
    if len(str(given)) > LONGEST_PATH:
        raise InputError("carl.usage.invalid", "That is too long for a path.", "Check its text.")
    project = project_of(context)
    # Unlike `Path`, `os.path` leaves alone a name such as Word's ~$draft.docx.
    whole = real(context.cwd) / os.path.expanduser(given)  # noqa: PTH111
    at = Path("/")
    for part in whole.parts[1:]:
        above, at = at, at.parent if part == ".." else at / part
        if os.path.islink(at):  # noqa: PTH114 - `Path` raises where it may not look
            if above.is_relative_to(project):
                raise Refused(
                    "carl.file.link",
                    f"{shown(context, at)} is a link, and the file tools follow none.",
                    "Name the file itself, if it is in the project.",
                )
            at = real(at)
    if not at.is_relative_to(project):
        raise outside(context, str(given))
    return at


def rooted(context: Context, folder: Path) -> Context:
    """For the file tools to take another folder for the project. The caller asks the policy."""
    return replace(context, cwd=folder, principal=replace(context.principal, project=folder))


def outside(context: Context, given: str) -> Refused:
    return Refused(
        "carl.file.outside",
        f"{given} is outside the project, {project_of(context)}.",
        "Give a path within it. The person can copy a file in.",
    )


def shown(context: Context, path: Path) -> str:
    """From the working folder, so that it can be given back as it is."""
    near = path.is_relative_to(project_of(context))
    name = os.path.relpath(path, real(context.cwd)) if near else path
    return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def blaming_links(context: Context, path: Path) -> Iterator[None]:
    """A link that is swapped in late makes the opening fail. This calls that a refusal."""
    try:
        yield
    except (CarlError, OSError):
        if path.is_relative_to(project_of(context)):
            inside(context, path)
        raise


def opened(context: Context, path: Path) -> BinaryIO:
    with blaming_links(context, path):
        must_exist(context, path)
        must_not_be_folder(context, path)
        return open_regular(path)


def must_not_be_folder(context: Context, path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112
        message = f"{shown(context, path)} is a folder."
        raise InputError("carl.file.is_folder", message, "Name a file. `file list` shows them.")


def must_exist(context: Context, path: Path) -> None:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError) as error:
        close = _close_name(context, path)
        raise InputError(
            "carl.file.not_found",
            f"There is no {shown(context, path)}.",
            f"Did you mean {close}?" if close else "`file list` shows what there is.",
        ) from error


def _close_name(context: Context, path: Path) -> str | None:
    from carl.agent.files.walking import Walk

    if not (path.parent.is_relative_to(project_of(context)) and path.parent.is_dir()):
        return None
    beside = (each.path for each in islice(Walk(context, path.parent, depth=1), 2000))
    close = nearest(path.name, (each.name for each in beside))
    return close and shown(context, path.parent / close)
