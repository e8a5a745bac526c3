"""Which folders may bring their own settings, hooks and house rules to the agent."""

import hashlib
import time
from pathlib import Path
from typing import Literal

from carl.runtime.database import transaction
from carl.runtime.project import find_project

Standing = Literal["trusted", "untrusted", "changed", "unchecked"]
"""`changed` was trusted with other hooks or settings. `unchecked`: the user turned this off."""

PINNED = (".carl/settings.toml", ".carl/hooks.toml")
"""These can send a key elsewhere or run a command, so a pull that changes one asks again."""
_EVERY_FOLDER = "*"


def folder_of(cwd: Path) -> Path:
    return find_project(cwd) or cwd.resolve()


def standing(folder: Path) -> Standing:
    with transaction() as db:
        query = "SELECT folder, digest FROM trust WHERE folder IN (?, ?)"
        found = dict(db.execute(query, (_key(folder), _EVERY_FOLDER)))
    if _EVERY_FOLDER in found:
        return "unchecked"
    if not found:
        return "untrusted"
    return "trusted" if found[_key(folder)] == _digest(folder) else "changed"


def is_trusted(folder: Path) -> bool:
    return standing(folder) in ("trusted", "unchecked")


def changed_files(folder: Path) -> list[str]:
    """Since it was trusted."""
    with transaction() as db:
        row = db.execute("SELECT digest FROM trust WHERE folder = ?", (_key(folder),)).fetchone()
    differing = {*(row[0] if row else "").split()} ^ {*_digest(folder).split()}
    names = {each.partition(":")[0] for each in differing}
    return [path for path in PINNED if Path(path).name in names]


def acknowledge(folder: Path) -> None:
    _keep(_key(folder), _digest(folder))


def forget(folder: Path | None) -> None:
    """None forgets every folder, and turns the check back on."""
    with transaction() as db:
        query = "DELETE FROM trust WHERE :it IS NULL OR folder = :it"
        db.execute(query, {"it": folder and _key(folder)})


def check_folders(*, on: bool) -> None:
    if not on:
        _keep(_EVERY_FOLDER, "")
        return
    with transaction() as db:
        db.execute("DELETE FROM trust WHERE folder = ?", (_EVERY_FOLDER,))


def _keep(key: str, digest: str) -> None:
    with transaction() as db:
        db.execute("INSERT OR REPLACE INTO trust VALUES (?, ?, ?)", (key, digest, time.time()))


def _key(folder: Path) -> str:
    # A URI, since a folder's name need not be UTF-8.
    return folder.resolve().as_uri()


def _digest(folder: Path) -> str:
    digests = []
    for path in (folder / name for name in PINNED):
        if path.is_file():
            with path.open("rb") as file:
                digests.append(f"{path.name}:{hashlib.file_digest(file, 'sha256').hexdigest()}")
    return " ".join(digests)
