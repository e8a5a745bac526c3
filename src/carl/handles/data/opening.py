"""The vault of data handles, and the files behind them."""

import os
from pathlib import Path

from carl.handles.table import Record, Table, holder
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.vault import Vault

DEFAULT_TTL = 24 * 3600


def folder() -> Path:
    """Where the files are that CARL makes for data handles. Only the user may enter it."""
    path = user_state() / "handles"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def new_file() -> Path:
    """An empty 0600 file in that folder, to fill and adopt."""
    path = folder() / os.urandom(16).hex()
    path.touch(mode=0o600, exist_ok=False)
    return path


def _delete(record: Record) -> None:
    if record["source"] != "file":
        Path(record["path"]).unlink(missing_ok=True)


VAULT = Vault("data", Table("data"), release=_delete)


def adopt(context: Context, path: Path, label: str, ttl: float = DEFAULT_TTL) -> str:
    """A handle for a file that CARL made and may still be writing. It goes when the handle does."""
    path = path.resolve()
    if not path.is_relative_to(user_state().resolve()):
        raise ValueError(f"{path} is not CARL's own to delete.")
    path.chmod(0o600)
    record = {"source": "output", "path": str(path)}
    return VAULT.put(record, holder(context), ttl=ttl, label=label).ref
