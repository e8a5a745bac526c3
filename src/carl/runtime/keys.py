"""This machine's Ed25519 signing keys, one for each purpose."""

import os
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carl.runtime.project import user_state
from carl_core.errors import CarlError


def key_file(purpose: str) -> Path:
    return user_state() / "keys" / f"{purpose}.pem"


def signing_key(purpose: str) -> Ed25519PrivateKey:
    """Made on first use."""
    path = key_file(purpose)
    if not path.exists():
        _create(path)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (ValueError, TypeError) as error:
        raise _damaged(path) from error
    if not isinstance(key, Ed25519PrivateKey):
        raise _damaged(path)
    return key


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with tempfile.NamedTemporaryFile(dir=path.parent) as scratch:
        scratch.write(pem)
        scratch.flush()
        os.fsync(scratch.fileno())
        try:
            # Unlike a rename, a link never replaces the key that another process has just made.
            os.link(scratch.name, path)
        except FileExistsError:
            return


def _damaged(path: Path) -> CarlError:
    return CarlError(
        "carl.key.unreadable", f"{path} is not an Ed25519 private key.", "Restore it from a backup."
    )
