"""A camp is a folder: its database, its keys and its jobs."""

import sqlite3
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from carl.runtime.database import Migrations, transaction_in
from carl.runtime.operation import About, Context
from carl.runtime.project import user_state
from carl_core.errors import InputError
from carl_core.steps import new_id

DATABASE = "camp.db"
Folder = Annotated[
    str | None, About("The camp's own. By default, in the user's state.", metavar="FOLDER")
]


@dataclass(frozen=True)
class Camp:
    folder: Path

    @classmethod
    def of(cls, context: Context, folder: str | None, *, create: bool = False) -> "Camp":
        path = context.cwd / Path(folder).expanduser() if folder else user_state() / "camp-server"
        if not (create or (path / DATABASE).is_file()):
            hint = "Begin one with `carl camp admin org NAME`, or pass its --folder."
            raise InputError("carl.camp.no_camp", f"There is no camp in {path}.", hint)
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(path.resolve())

    def transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        return transaction_in(self.folder / DATABASE, _migrations(), "Restore it from a backup.")


def fact(db: sqlite3.Connection, name: str) -> str | None:
    row = db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
    return str(row[0]) if row else None


def keep_fact(db: sqlite3.Connection, name: str, value: str) -> None:
    db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, value))


def issuer(db: sqlite3.Connection) -> str:
    """It stays the same under whichever address the camp is reached."""
    if not (known := fact(db, "issuer")):
        keep_fact(db, "issuer", known := f"urn:carl:camp:{new_id()}")
    return known


@cache
def _migrations() -> Migrations:
    """Append only. In a file, a semicolon at the end of a line ends a statement."""
    files = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
    return [[it for it in f.read_text("utf-8").split(";\n") if it.strip()] for f in files]
