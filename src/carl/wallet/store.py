"""wallet.enc. Fernet fails alike for a wrong passphrase and a damaged file, so a checksum tells."""

import base64
import hashlib
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from carl.runtime.project import user_state
from carl_core import redaction
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import to_json
from carl_core.hashing import hash_value

FORMAT = 1
KDF, ROUNDS = "pbkdf2-sha256", 600_000
LARGEST = 1 << 20
ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")


@dataclass(frozen=True, repr=False)
class Contents:
    address: str
    key: str
    secrets: dict[str, str]
    """The recovery phrase, if the key came from one."""

    def __post_init__(self) -> None:
        for each in (self.key.removeprefix("0x"), *self.secrets.values()):
            redaction.remember(each)


@dataclass(frozen=True)
class Sealed:
    """What can be known without the passphrase."""

    address: str
    salt: bytes
    token: bytes

    def opened(self, passphrase: str) -> Contents | None:
        """None if the passphrase is wrong: the checksum has shown that the file is whole."""
        try:
            plain = _fernet(passphrase, self.salt).decrypt(self.token)
        except InvalidToken:
            return None
        if (contents := Contents(**json.loads(plain))).address != self.address:
            raise _corrupt("its address isn't its key's")
        return contents


def file() -> Path:
    return user_state() / "wallet.enc"


def read() -> Sealed:
    if not os.path.lexists(file()):
        hint = "Make one with `carl wallet create`, or `carl wallet import`."
        raise InputError("carl.wallet.missing", "There is no wallet.", hint)
    with file().open("rb") as opened:
        raw = opened.read(LARGEST)
    try:
        stored = json.loads(raw)
        if stored.pop("sha256") != hash_value(stored):
            raise _corrupt("its checksum doesn't match")
        if stored["format"] > FORMAT:
            raise too_new(file(), stored["format"], FORMAT)
        if (stored["kdf"], stored["rounds"]) != (KDF, ROUNDS):
            raise _corrupt("it names another way to derive its key")
        return Sealed(stored["address"], bytes.fromhex(stored["salt"]), stored["token"].encode())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _corrupt("it isn't laid out as a wallet") from error


def require_none() -> None:
    if os.path.lexists(file()):
        raise _exists(read())


def create(contents: Contents, passphrase: str) -> None:
    salt = os.urandom(16)
    token = _fernet(passphrase, salt).encrypt(to_json(asdict(contents)).encode())
    stored = {"format": FORMAT, "kdf": KDF, "rounds": ROUNDS, "salt": salt.hex()}
    stored |= {"address": contents.address, "token": token.decode()}
    file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Its mode is 0600 from the start.
    with tempfile.NamedTemporaryFile(dir=file().parent, prefix=".wallet.") as scratch:
        scratch.write(to_json(stored | {"sha256": hash_value(stored)}, indent=2).encode())
        scratch.flush()
        os.fsync(scratch.fileno())
        try:
            # Unlike a rename, a link never replaces a wallet.
            os.link(scratch.name, file())
        except FileExistsError:
            raise _exists(read()) from None


def _fernet(passphrase: str, salt: bytes) -> Fernet:
    from unicodedata import normalize

    # Keyboards differ in how they compose an accent.
    typed = normalize("NFC", passphrase).encode(errors="surrogateescape")
    return Fernet(base64.urlsafe_b64encode(hashlib.pbkdf2_hmac("sha256", typed, salt, ROUNDS)))


def _exists(found: Sealed) -> CarlError:
    return InputError(
        "carl.wallet.exists",
        f"There is a wallet already, {found.address}, and it is never overwritten.",
        f"For another, move {file()} aside, and keep it: it may hold money.",
    )


def _corrupt(why: str) -> CarlError:
    return CarlError(
        "carl.wallet.corrupt",
        f"{file()} is damaged: {why}. It is left as it is.",
        "Restore it from a backup; or move it aside, and `carl wallet import` your exported key.",
    )
