"""The vault of data handles, and the files behind them."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from carl.handles.table import ANYONE, Record, Table, holder
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.redaction import excerpt
from carl_core.vault import Vault, check_ttl

DEFAULT_TTL = 24 * 3600


def folder() -> Path:
    """Where the files are that CARL makes for data handles. Only the user may enter it."""
    path = user_state().resolve() / "handles"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def new_file() -> Path:
    """An empty 0600 file in that folder, to fill and adopt."""
    _clear_orphans()
    path = folder() / f"{os.urandom(16).hex()}.bytes"
    path.touch(mode=0o600, exist_ok=False)
    return path


def _delete(record: Record) -> None:
    if record["source"] != "file":
        Path(record["path"]).unlink(missing_ok=True)


VAULT = Vault("data", Table("data"), release=_delete, where_listed="See `carl handle list`.")


def adopt(context: Context, path: Path, label: str, ttl: float = DEFAULT_TTL) -> str:
    """A handle for a file that CARL made and may still be writing. It goes when the handle does."""
    path = path.resolve()
    if not path.is_relative_to(user_state().resolve()):
        raise ValueError(f"{path} is not CARL's own to delete.")
    path.chmod(0o600)
    return put(context, {"source": "output", "path": str(path)}, label, ttl)


def store(context: Context, chunks: Iterable[bytes], record: Record, label: str, ttl: float) -> str:
    """A handle for these bytes. If they fail to arrive, nothing is left."""
    check_ttl(ttl)
    path = new_file()
    try:
        with path.open("wb") as file:
            file.writelines(chunks)
        return put(context, {**record, "path": str(path)}, label, ttl)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def put(context: Context, record: Record, label: str, ttl: float) -> str:
    return VAULT.put(record, holder(context), ttl=ttl, label=excerpt(label, 300)).ref


def _clear_orphans() -> None:
    """A process that is killed while it fills a file leaves it with no handle."""
    old, long_ago = set(), time.time() - DEFAULT_TTL
    for path in folder().glob("*.bytes"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < long_ago:
                old.add(path.name)
    if old:
        held = {Path(each.value["path"]).name for each in VAULT.handles(ANYONE) if each.value}
        for name in old - held:
            (folder() / name).unlink(missing_ok=True)
