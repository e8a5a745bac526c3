"""Making, opening and finding sessions. A damaged one is set aside."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path

from carl.agent.sessions.log import FORMAT, LOG, RECORD, Record, Session, folder_of, root
from carl.runtime import locking
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import find_project
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import drop_half_line, read_lines, write_json
from carl_core.steps import new_id

OF_A_NOTE = "note"
"""The intent of a worker's session. It is found by its id, and isn't among the person's chats."""
DAMAGED = "carl.session.damaged"
OnDamage = Callable[[CarlError], None]


def create(project: Path, cwd: Path, intent: str, title: str, id: str | None = None) -> Record:
    now = time.time()
    record = Record(id or new_id(), str(project), intent, title, now, now, str(cwd))
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    # Made under another name, so that nobody takes a half-made one for a damaged one.
    scratch = root() / f".{new_id()}"
    scratch.mkdir(mode=0o700)
    (scratch / LOG).touch(mode=0o600)
    write_json(scratch / RECORD, {"format": FORMAT, **asdict(record)})
    scratch.rename(folder_of(record.id))
    return record


def load(id: str) -> Session:
    """A damaged one is set aside, and that is the error."""
    session = Session(record_of(id))
    with _setting_aside(id, LOG):
        (folder_of(id) / LOG).stat()
        for entry in read_lines(folder_of(id) / LOG)[0]:
            session.replay(entry)
    return session


@contextmanager
def held(id: str) -> Iterator[Session]:
    """For a writer. Two terminals may share a session, but not a turn."""
    with _locked(id):
        session = load(id)
        drop_half_line(folder_of(id) / LOG)
        session.settle()
        yield session


def _locked(id: str) -> AbstractContextManager[None]:
    message = f"Session {id[:8]} is in the middle of a turn in another process."
    hint = "Wait for that turn to end, or start a new session."
    return locking.alone(folder_of(id), CarlError("carl.session.busy", message, hint))


def delete(id: str) -> None:
    with _locked(id):
        gone = root() / f".{id}"
        folder_of(id).rename(gone)
        shutil.rmtree(gone)


def record_of(id: str) -> Record:
    with _setting_aside(id, RECORD):
        stored = json.loads((folder_of(id) / RECORD).read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise too_new(f"Session {id[:8]}", version, FORMAT)
        return Record(**stored | {"id": id})


@contextmanager
def _setting_aside(id: str, name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _set_aside(id, name, error) from error
    except (ArithmeticError, RecursionError) as error:
        raise _set_aside(id, name, error) from error


def _set_aside(id: str, name: str, fault: Exception) -> CarlError:
    if not folder_of(id).exists():
        return _not_found(id)
    aside = root() / "damaged" / f"{id}-{new_id()[:4]}"
    aside.parent.mkdir(exist_ok=True)
    folder_of(id).rename(aside)
    return CarlError(
        DAMAGED,
        f"Session {id[:8]} is damaged ({name}: {type(fault).__name__}), and has been set aside.",
        f"Nothing was deleted: its files are in {aside}.",
    )


def _ids() -> list[str]:
    return [each.name for each in root().glob("[0-9a-f]" * 16) if each.is_dir()]


def listed(cwd: Path | None, on_damage: OnDamage) -> list[Record]:
    """Those of the project that `cwd` is in, or with None all. The latest used is first."""
    records = []
    for id in _ids():
        try:
            records.append(record_of(id))
        except CarlError as error:
            on_damage(error)
    records = [each for each in records if each.intent != OF_A_NOTE]
    if cwd:
        project, cwd = find_project(cwd), cwd.resolve()
        folders = {Path(each.project) for each in records}
        # Outside a project: the nearest folder upward in which there was a chat, but not home.
        above = (each for each in cwd.parents if each not in (Path.home(), *Path.home().parents))
        nearest = project or next((each for each in (cwd, *above) if each in folders), cwd)
        records = [each for each in records if _belongs(Path(each.project), nearest, project)]
    return sorted(records, key=lambda each: each.updated, reverse=True)


def _belongs(folder: Path, nearest: Path, project: Path | None) -> bool:
    return folder == nearest or bool(
        project and folder.is_dir() and find_project(folder) == project
    )


def find(reference: str, cwd: Path, on_damage: OnDamage) -> str:
    """By id or unique prefix. `last` is the latest here that can be read."""
    if reference == "last":
        for record in listed(cwd, on_damage):
            try:
                return load(record.id).id
            except CarlError as error:
                on_damage(error)
        raise InputError(
            "carl.session.not_found", "There is no session here yet.", "Start one with `carl`."
        )
    found = [id for id in _ids() if reference and id.startswith(reference)]
    refuse_several("carl.session.ambiguous", reference, sorted(id[:8] for id in found))
    if not found:
        raise _not_found(reference)
    return found[0]


def _not_found(reference: str) -> CarlError:
    return InputError(
        "carl.session.not_found",
        f"No session's id starts with '{reference}'.",
        "`carl session list --all` shows every session.",
    )
