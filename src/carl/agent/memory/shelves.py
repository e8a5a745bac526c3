"""Where memories are kept: the database, and the org's folder. Opening either clears the faded."""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

from carl.agent.memory import record
from carl.agent.memory.record import Memory
from carl.runtime.database import transaction
from carl.runtime.project import find_project
from carl.runtime.settings import with_origin
from carl_core.errors import CarlError, InputError
from carl_core.paths import real

MOST_BY_AGENTS = 500
"""For one owner. Past it, those that would fade first go."""
LARGEST_FILE = 1 << 16
_FADES = "json_extract(record, '$.fades')"
Warn = Callable[[CarlError], None]


@dataclass
class Local:
    db: sqlite3.Connection

    def get(self, id: str) -> Memory | None:
        row = self.db.execute("SELECT record FROM memories WHERE id = ?", (id,)).fetchone()
        return record.parse(row[0], f"Memory {id}") if row else None

    def starting(self, owner: str) -> list[Memory]:
        """The user's own, and those whose owner starts so."""
        query = "SELECT id, record FROM memories WHERE scope = 'user' OR instr(owner, ?) = 1"
        return [record.parse(row, f"Memory {id}") for id, row in self.db.execute(query, (owner,))]

    def put(self, memory: Memory) -> None:
        row = (memory.id, memory.scope, memory.owner, memory.stored())
        self.db.execute("INSERT OR REPLACE INTO memories VALUES (?, ?, ?, ?)", row)
        trim = f"""DELETE FROM memories WHERE id IN (SELECT id FROM memories
            WHERE id != ? AND scope = ? AND owner = ?
            AND json_extract(record, '$.author') LIKE 'agent:%'
            ORDER BY {_FADES} DESC LIMIT -1 OFFSET ?)"""
        self.db.execute(trim, (*row[:3], MOST_BY_AGENTS - memory.by_agent))

    def drop(self, id: str) -> None:
        self.db.execute("DELETE FROM memories WHERE id = ?", (id,))


@contextmanager
def local() -> Iterator[Local]:
    with transaction() as db:
        db.execute(f"DELETE FROM memories WHERE {_FADES} <= ?", (record.now(),))
        yield Local(db)


@dataclass
class Org:
    """A file to a memory, written whole, so that no writer loses another's even with no lock."""

    folder: Path
    memories: dict[str, Memory]

    @property
    def writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    def get(self, id: str) -> Memory | None:
        return self.memories.get(id)

    def put(self, memory: Memory) -> None:
        from carl.handles.data.safe_files import write_out

        write_out(BytesIO(memory.stored().encode()), self.file(memory.id), 0o666, force=True)

    def drop(self, id: str) -> None:
        self.file(id).unlink(missing_ok=True)

    def file(self, id: str) -> Path:
        return self.folder / f"{id}.memory.json"


def org_folder(cwd: Path) -> Path | None:
    given, origin = with_origin("org_memory", cwd)
    if not given:
        return None
    # It must be the same folder from wherever the command is run.
    start = Path(origin).parent if Path(origin).is_absolute() else find_project(cwd) or cwd
    start = start.parent if start.name == ".carl" else start
    return real(start / Path(given).expanduser())


def require_org_folder(cwd: Path) -> Path:
    if folder := org_folder(cwd):
        return folder
    raise InputError(
        "carl.memory.no_org",
        "The org scope needs a shared folder, and the setting org_memory names none.",
        "Set it: `carl config set org_memory FOLDER`.",
    )


@contextmanager
def org(folder: Path, warn: Warn) -> Iterator[Org]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        # It isn't made here: an unmounted share would silently become a folder of one's own.
        raise InputError(
            "carl.memory.no_org",
            f"Can't open {folder}, which org_memory names: {error.strerror}.",
            "Make or mount that folder, or change the setting.",
        ) from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        shelf = Org(folder, {})
        for file in sorted(folder.glob(shelf.file("[0-9a-f]" * 16).name)):
            try:
                _take_in(shelf, file)
            except CarlError as error:
                warn(error)
            except OSError as error:
                warn(CarlError("carl.io.failed", f"Can't clear {file}: {error.strerror}."))
        yield shelf
    finally:
        os.close(descriptor)


def _take_in(shelf: Org, file: Path) -> None:
    from carl.handles.data.safe_files import open_regular

    with open_regular(file) as opened:
        found = record.parse(opened.read(LARGEST_FILE), str(file))
    # Others write these files, so the name says which memory it is, and not the content.
    memory = replace(found, id=file.name[:16], scope="org")
    if memory.trace.fades > record.now():
        shelf.memories[memory.id] = memory
    elif shelf.writable:
        shelf.drop(memory.id)


def keep(shelf: Local | Org, memory: Memory) -> Memory:
    earlier = shelf.get(memory.id)
    kept = earlier.repeated(memory) if earlier else memory
    shelf.put(kept)
    return kept
