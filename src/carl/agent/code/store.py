"""Copies, and their records.

They are kept in the user's state. There, neither the tested code nor a file tool can reach a
record, nor read in someone's copy what the policy withholds in the project.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from carl.handles.processes.supervisor import folders
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import locked, write_json
from carl_core.hashing import hash_value
from carl_core.paths import real

FORMAT = 1
RECORD = "copy.json"
_DISCARDED = "discarded.json"


@dataclass
class Copy:
    id: str
    project: str
    session: str | None
    actor: str
    call_id: str | None
    created_at: float
    originals: dict[str, str]
    """The digest of each file as it was copied, by its path from the project's root."""
    lent: list[str]
    """What stays in the project, for the tests to read: environments, large data and links."""
    test: dict[str, Any] | None = None
    """The last test run that ended."""
    edit: list[str] | None = None
    """The last edit's digest, and its file's before it."""
    applying: dict[str, list[str | None]] = field(default_factory=dict)
    """For each file, the digests of the copy's version and of what it becomes in the project."""
    applied: dict[str, Any] | None = None
    format: int = FORMAT

    @property
    def folder(self) -> Path:
        return shelf(Path(self.project)) / self.id

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def base(self) -> Path:
        """The files as they were."""
        return self.folder / "base"

    def save(self, folder: Path | None = None) -> None:
        write_json((folder or self.folder) / RECORD, asdict(self))

    def lends(self, name: str) -> bool:
        return any(name == each or name.startswith(f"{each}/") for each in self.lent)


def shelf(project: Path) -> Path:
    return real(user_state()) / "code" / hash_value(str(project))[:16]


def _read(folder: Path) -> Copy:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if record["format"] > FORMAT:
            raise too_new(f"Copy {folder.name}", record["format"], FORMAT)
        return Copy(**record)
    except (OSError, ValueError, TypeError, KeyError) as error:
        if not folder.exists():
            raise _not_found(f"Copy {folder.name} has been discarded.") from error
        raise CarlError(
            "carl.code.damaged",
            f"The record of copy {folder.name} can't be read: {error}.",
            f"Its files are in {folder / 'files'}. `carl code discard {folder.name}` deletes it.",
        ) from error


def _folders(context: Context) -> list[Path]:
    return sorted(shelf(project_of(context)).glob("[!.]*/"))


def visible(context: Context, *, quietly: bool = False) -> list[Copy]:
    """Newest first. The person sees all of the project's, and an agent its own session's."""
    found, principal = [], context.principal
    for folder in filter(Path.is_dir, _folders(context)):
        try:
            found.append(_read(folder))
        except CarlError as error:
            if folder.exists() and not quietly:
                context.warn_of(error)
    own = (each for each in found if each.session == principal.session or not principal.is_agent)
    return sorted(own, key=lambda each: each.created_at, reverse=True)


def open_one(context: Context, copies: list[Copy]) -> Copy | None:
    """The one that the caller is working in."""
    own = next((each for each in copies if each.session == context.principal.session), None)
    return None if own is None or own.applied else own


def find(context: Context, reference: str | None) -> Copy:
    return _read(folder_of(context, reference))


def folder_of(context: Context, reference: str | None) -> Path:
    """The person can also name one whose record is damaged."""
    copies = visible(context, quietly=True)
    if not reference or reference == "last":
        if not copies:
            raise _not_found("There is no copy of the project yet.")
        return ((not reference and open_one(context, copies)) or copies[0]).folder
    known = [each.folder for each in copies] if context.principal.is_agent else _folders(context)
    found = [each for each in known if each.name.startswith(reference) and each.is_dir()]
    if not found:
        raise _not_found(f"No copy's id starts with '{reference}'.")
    refuse_several("carl.code.ambiguous", reference, sorted(each.name for each in found))
    return found[0]


@contextmanager
def held(folder: Path) -> Iterator[Copy]:
    """As it is now, with nobody else changing it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except FileNotFoundError as error:
            raise _not_found(f"Copy {folder.name} has been discarded.") from error
        yield _read(folder)


@contextmanager
def tidied(project: Path) -> Iterator[Path]:
    """The shelf, locked, and without what a killed start or discard left."""
    (folder := shelf(project)).mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder):
        for left in folder.glob(".*.partial"):
            folders.remove(str(left))
        yield folder


def discard(context: Context, reference: str) -> str:
    with tidied(project_of(context)) as place:
        note, session = place / _DISCARDED, context.principal.session
        last = json.loads(note.read_bytes()) if note.exists() else None
        if last and last["session"] == session and not (place / last["copy"]).exists():
            # Made again after a crash, `last` mustn't take the next copy too.
            same_call = context.call_id and last["call"] == [context.call_id, reference]
            if same_call or reference == last["copy"]:
                return str(last["copy"])
        folder, call = folder_of(context, reference), [context.call_id, reference]
        write_json(note, {"format": FORMAT, "copy": folder.name, "session": session, "call": call})
        with locked(folder):
            gone = folder.rename(place / f".{folder.name}.{os.getpid()}.partial")
        folders.remove(str(gone))
    return folder.name


def _not_found(message: str) -> InputError:
    hint = "`code start` makes one, and `code list` shows those that there are."
    return InputError("carl.code.not_found", message, hint)
