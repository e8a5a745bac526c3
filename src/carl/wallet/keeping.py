"""The passphrase in the system's keyring, for a set time. It is never kept in a file."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from carl.runtime.children import PASSPHRASE_VARIABLE
from carl.runtime.secret_key import SERVICE
from carl.wallet import store
from carl_core.errors import CarlError
from carl_core.files import to_json

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

T = TypeVar("T")
FORMAT = 1


class Kept(NamedTuple):
    passphrase: str
    until: float


def require_keyring() -> "KeyringBackend":
    if ring := _keyring():
        return ring
    raise CarlError(
        "carl.wallet.no_keyring",
        "This machine has no keyring to keep the passphrase in.",
        f"Set {PASSPHRASE_VARIABLE}, or type the passphrase when you are asked.",
    )


def keep(passphrase: str, seconds: float) -> float:
    ring, now = require_keyring(), time.time()
    entry = {"format": FORMAT, "passphrase": passphrase, "since": now, "until": now + seconds}
    _using(lambda: ring.set_password(SERVICE, _account(), to_json(entry)))
    return now + seconds


def kept() -> Kept | None:
    """A keyring can't expire an entry, so one whose time is up is removed here."""
    if not (ring := _keyring()) or not (text := _entry(ring)):
        return None
    try:
        entry = json.loads(text)
        # Setting the clock back mustn't unlock it for longer.
        is_live = entry["format"] == FORMAT and entry["since"] <= time.time() < entry["until"]
        found = Kept(entry["passphrase"], entry["until"]) if is_live else None
    except (ValueError, LookupError, TypeError):
        found = None
    if not found:
        forget()
    return found


def forget() -> bool:
    """Whether there was one."""
    if not (ring := _keyring()) or _entry(ring) is None:
        return False
    _using(lambda: ring.delete_password(SERVICE, _account()))
    return True


def _account() -> str:
    return f"wallet:{store.file()}"


def _entry(ring: "KeyringBackend") -> str | None:
    return _using(lambda: ring.get_password(SERVICE, _account()))


def _keyring() -> "KeyringBackend | None":
    import keyring
    from keyring.core import load_env

    chosen = _using(lambda: load_env() or keyring.get_keyring())
    # Below 1 are the backends that keep nothing, or keep it in a file of their own.
    return next((it for it in getattr(chosen, "backends", [chosen]) if it.priority >= 1), None)


def _using(work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:
        # Each backend has errors of its own.
        raise CarlError(
            "carl.wallet.keyring_failed",
            f"The keyring doesn't work: {error}.",
            "Unlock it, or run this in your desktop session.",
        ) from error
