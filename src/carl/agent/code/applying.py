"""Bringing a copy's changes into the project. If any conflicts, none is made."""

import hashlib
import io
import os
import stat
from pathlib import Path
from typing import NamedTuple

from carl.agent.code import changes, merging
from carl.agent.code.changes import Changes, content, digest_of
from carl.agent.code.store import Copy
from carl.agent.files.walking import some
from carl.handles.data.safe_files import open_folder_of, write_out
from carl.runtime.operation import Context, Use
from carl_core.errors import CarlError, InputError


class Move(NamedTuple):
    name: str
    found: str | None
    """The digest of the project's file, if there is one."""
    data: bytes | None
    """None deletes it."""

    @property
    def digest(self) -> str | None:
        return None if self.data is None else hashlib.sha256(self.data).hexdigest()


class _ConflictError(Exception):
    """Its text follows the file's name."""


def checked(copy: Copy, digest: str | None, *, is_agent: bool) -> Changes:
    now = changes.of(copy)
    if not now.kinds:
        message = f"Copy {copy.id} changes nothing."
        raise InputError("carl.code.no_changes", message, "`code discard` deletes it.")
    # An approval is for a call's arguments, so this is what ties it to the diff that was shown.
    if is_agent and not digest:
        raise InputError("carl.usage.invalid", "Give `digest`.", "`code diff` returns it.")
    if digest and digest != now.digest:
        raise InputError(
            "carl.code.changed",
            f"Copy {copy.id} has changed since it had the digest {digest}.",
            "Read `code diff` again, and give the digest that it shows.",
        )
    return now


def moves(copy: Copy, now: Changes) -> list[Move]:
    """Deletions come first, since one may make way for a folder."""
    found, conflicts = [], {}
    for name in now.kinds:
        try:
            found.append(_move(copy, now, name))
        except _ConflictError as conflict:
            conflicts[name] = str(conflict)
    if conflicts:
        raise _refusal(copy, conflicts, "Nothing was applied")
    return sorted(found, key=lambda move: move.data is not None)


def _move(copy: Copy, now: Changes, name: str) -> Move:
    project, kind = Path(copy.project), now.kinds[name]
    path = project / name
    for above in Path(name).parents:
        is_gone = not os.path.lexists(project / above) or now.kinds.get(str(above)) == "deleted"
        if not (is_gone or stat.S_ISDIR((project / above).lstat().st_mode)):
            raise _ConflictError(f"would be in {above}, which is now a file or a link")
    if (found := digest_of(path)) is None and os.path.lexists(path):
        if kind == "deleted" and name in copy.applying:
            return Move(name, None, None)
        raise _ConflictError("is a folder or a link there, or can't be read")
    if found == now.digests.get(name) or copy.applying.get(name) == [now.digests.get(name), found]:
        # It is done: by hand, or by a call that was killed.
        return Move(name, found, content(path) if found else None)
    if found and not path.lstat().st_mode & stat.S_IWUSR:
        raise _ConflictError("is read-only there")
    ours = None if kind == "deleted" else content(copy.files / name)
    if found == copy.originals.get(name):
        return Move(name, found, ours)
    if not found:
        raise _ConflictError("was deleted there")
    if ours is None or kind == "added":
        raise _ConflictError(f"was {'edited' if ours is None else 'added'} there")
    if (both := merging.merged(content(copy.base / name), ours, content(path))) is None:
        raise _ConflictError("was edited there at the same lines")
    return Move(name, found, both)


def apply(context: Context, copy: Copy, now: Changes) -> list[str]:
    """Returns the files in which the project's own changes were kept beside the copy's."""
    project, planned, again = Path(copy.project), moves(copy, now), bool(copy.applying)
    for move in planned:
        context.require(Use("write", project / move.name))
    copy.applying = {move.name: [now.digests.get(move.name), move.digest] for move in planned}
    copy.save()
    for move in (each for each in planned if each.digest != each.found):
        path = project / move.name
        if digest_of(path) != move.found:
            raise _refusal(copy, {move.name: "changed just now"}, "Only part was applied")
        if move.data is None:
            with open_folder_of(path) as folder:
                os.unlink(path.name, dir_fd=folder)
            continue
        for left in path.parent.glob(".carl-*.partial") if again else ():
            if move.data.startswith(content(left)):
                left.unlink()
        mode = 0o777 if (copy.files / move.name).stat().st_mode & stat.S_IXUSR else 0o666
        write_out(io.BytesIO(move.data), path, mode, force=move.found is not None)
    return [move.name for move in planned if move.digest != now.digests.get(move.name)]


def _refusal(copy: Copy, conflicts: dict[str, str], outcome: str) -> CarlError:
    said = some([f"{name} {why}" for name, why in conflicts.items()], 5)
    error = CarlError(
        "carl.code.conflict",
        f"{outcome}, since the project has changed: {said}.",
        f"Copy {copy.id} is kept. Undo that in the project and apply it again, or make its change "
        "anew after `carl code start --fresh`.",
    )
    error.context = {"conflicts": [*conflicts]}
    return error
