"""Secrets' values, encrypted in one file. Who may use them, and until when, is in the vault."""

import fcntl
import json
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carl.runtime.project import user_state
from carl_core import redaction
from carl_core.errors import CarlError, too_new
from carl_core.files import atomic_path

FORMAT = 1
MASKED_SECONDS = 90 * 86400
"""Ending a handle doesn't end the credential, so its value is masked for this much longer."""

Contents = dict[str, Any]
_remembered: tuple[object, ...] = ()


def store_file() -> Path:
    return user_state() / "secrets" / "store.json"


def remember_all() -> None:
    """Mask every stored secret from now on. It never prompts: a locked keyring is an error."""
    global _remembered
    path = store_file()
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return
    version = (path, found.st_ino, found.st_mtime_ns, found.st_size)
    if version == _remembered:
        return
    contents = read()
    if _current(contents) != contents["values"]:
        with _editing() as contents:
            contents["values"] = _current(contents)
    for value in _opened(contents, list(contents["values"]), prompt=False):
        redaction.remember(value)
    _remembered = version


def read() -> Contents:
    path = store_file()
    try:
        contents: Contents = json.loads(path.read_bytes())
        version = contents["format"]
        if version <= FORMAT:
            return {key: contents[key] for key in ("format", "key", "values")}
    except FileNotFoundError:
        return {"format": FORMAT, "key": None, "values": {}}
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged() from error
    raise too_new(path, version, FORMAT)


def add(name: str, value: str, ttl: float | None) -> str:
    """Returns the id under which it is kept."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    from carl.runtime import secret_key

    redaction.remember(value)
    slot, nonce = os.urandom(8).hex(), os.urandom(12)
    with _editing() as contents:
        contents["key"] = contents["key"] or secret_key.create()
        cipher = AESGCM(secret_key.load(contents["key"], prompt=True))
        contents["values"][slot] = {
            "name": name,
            "sealed": (nonce + cipher.encrypt(nonce, value.encode(), slot.encode())).hex(),
            "until": None if ttl is None else time.time() + ttl + MASKED_SECONDS,
        }
    return slot


def value_of(slot: str) -> str:
    (value,) = _opened(read(), [slot], prompt=True)
    redaction.remember(value)
    return value


def retire(slot: str) -> None:
    """From now on it is kept only to be masked."""
    with _editing() as contents:
        if kept := contents["values"].get(slot):
            kept["until"] = min(kept["until"] or float("inf"), time.time() + MASKED_SECONDS)


def erase(name: str, but: Collection[str] = ()) -> int:
    """Every value that has had this name. Returns how many there were."""
    with _editing() as contents:
        values = contents["values"]
        slots = [slot for slot, kept in values.items() if kept["name"] == name and slot not in but]
        for slot in slots:
            del values[slot]
    return len(slots)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """One process at a time."""
    folder = store_file().parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _editing() -> Iterator[Contents]:
    with locked("store"):
        contents = read()
        yield contents
        with atomic_path(store_file()) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_text(json.dumps(contents), encoding="utf-8")


def _current(contents: Contents) -> Contents:
    now = time.time()
    try:
        return {
            at: kept for at, kept in contents["values"].items() if (kept["until"] or now) >= now
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged() from error


def _opened(contents: Contents, slots: list[str], *, prompt: bool) -> list[str]:
    if not slots:
        return []
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    from carl.runtime import secret_key

    try:
        sealed = {slot: bytes.fromhex(contents["values"][slot]["sealed"]) for slot in slots}
        cipher = AESGCM(secret_key.load(contents["key"], prompt=prompt))
        return [
            cipher.decrypt(b[:12], b[12:], slot.encode()).decode() for slot, b in sealed.items()
        ]
    except (InvalidTag, ValueError, KeyError, TypeError) as error:
        raise _damaged() from error


def _damaged() -> CarlError:
    return CarlError(
        "carl.secret.unreadable",
        f"{store_file()} is damaged, or doesn't go with its key.",
        "Restore it from a backup, or move its folder aside and set the secrets again.",
    )
