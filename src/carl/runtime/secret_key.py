"""The key to the stored secrets: in the system's keyring if that works, and otherwise in a file."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from carl.runtime.project import user_state
from carl_core.errors import CarlError
from carl_core.files import atomic_path

SERVICE = "carl-workbench"
Place = dict[str, str]
"""`{id}`, and for a keyring, the name of its `backend`."""

_loaded: dict[str, bytes] = {}


def key_file(place: Place) -> Path | None:
    return None if "backend" in place else _file(place)


def _file(place: Place) -> Path:
    return user_state() / "keys" / f"secrets-{place['id']}.key"


def create() -> Place:
    key, place = os.urandom(32).hex(), {"id": os.urandom(8).hex()}
    if backend := _keep_in_keyring(place["id"], key):
        return {**place, "backend": backend}
    _file(place).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_path(_file(place)) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_text(key, encoding="ascii")
    return place


def load(place: Place, *, prompt: bool) -> bytes:
    """With `prompt`, the system may ask the user to unlock the keyring."""
    if place["id"] not in _loaded:
        if "backend" in place:
            key = _from_keyring(place, prompt)
        else:
            key = _file(place).read_text("ascii") if _file(place).exists() else None
        if key is None:
            raise CarlError(
                "carl.secret.key_missing",
                f"The key to the stored secrets is gone from {key_file(place) or 'the keyring'}.",
                f"Restore it, or move {user_state() / 'secrets'} aside and set the secrets again.",
            )
        _loaded[place["id"]] = bytes.fromhex(key)
    return _loaded[place["id"]]


def _keep_in_keyring(account: str, key: str) -> str | None:
    import keyring
    from keyring.core import load_env

    try:
        chosen = load_env() or keyring.get_keyring()
        # Below 1 are the backends that keep nothing, or keep it in a file of their own.
        usable = [each for each in getattr(chosen, "backends", [chosen]) if each.priority >= 1]
        if not usable:
            return None
        usable[0].set_password(SERVICE, account, key)
        name = f"{type(usable[0]).__module__}.{type(usable[0]).__name__}"
        # Masking needs the key at every command, so it must come back with no prompt.
        kept = _from_keyring({"id": account, "backend": name}, prompt=False)
    except Exception as error:  # noqa: BLE001 - each backend has errors of its own
        logging.getLogger("carl").warning("The keyring doesn't work: %r", error)
        return None
    return name if kept == key else None


def _from_keyring(place: Place, prompt: bool) -> str | None:
    from keyring.core import load_keyring

    try:
        # By name: looking for backends again is slow, and could find another.
        backend = load_keyring(place["backend"])
        if prompt:
            return backend.get_password(SERVICE, place["id"])
        with _without_prompts(backend):
            return backend.get_password(SERVICE, place["id"])
    except Exception as error:
        raise CarlError(
            "carl.secret.locked",
            f"The key to the stored secrets is in the keyring, which can't be read: {error}.",
            "Unlock the keyring, or run this in your desktop session.",
        ) from error


@contextmanager
def _without_prompts(backend: Any) -> Iterator[None]:
    """keyring itself always asks to unlock, so each system is told not to, or is asked first."""
    kind = type(backend).__module__.rpartition(".")[2]
    if kind == "macOS" and sys.platform == "darwin":
        security = ctypes.CDLL("/System/Library/Frameworks/Security.framework/Security")
        security.SecKeychainSetUserInteractionAllowed(False)
        try:
            yield
        finally:
            security.SecKeychainSetUserInteractionAllowed(True)
        return
    if kind in ("SecretService", "libsecret", "kwallet"):
        import secretstorage

        with closing(secretstorage.dbus_init()) as bus:
            if secretstorage.Collection(bus).is_locked():
                raise PermissionError("it is locked")
    yield
