"""The policy in force. Each version is a file named by its hash, and the database says which."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from carl.runtime.database import transaction
from carl.runtime.project import user_state
from carl_core.errors import CarlError, Refused
from carl_core.files import atomic_path

DEFAULT = Path(__file__).with_name("default.cedar")
ALWAYS = Path(__file__).with_name("always.cedar")
USE_DEFAULT = "default"


@dataclass(frozen=True)
class Policy:
    text: str
    file: Path | None = None
    """None for the default."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def tests_paths(self) -> bool:
        return bool(re.search(r"\b(path|relative|Target)\b", self.text))


def default() -> Policy:
    return Policy(DEFAULT.read_text(encoding="utf-8"))


def in_force() -> Policy:
    folder = user_state() / "policies"
    try:
        chosen = chosen_hash()
    except (CarlError, OSError):
        if os.path.lexists(folder):
            raise
        # None was ever set, so a read-only home is no reason to stop.
        return default()
    if chosen is None and any(folder.glob("*.cedar")):
        raise broken("the database no longer says which policy was set")
    if chosen in (None, USE_DEFAULT):
        return default()
    file = folder / f"{chosen}.cedar"
    try:
        policy = Policy(file.read_bytes().decode(), file)
    except (OSError, UnicodeError) as error:
        raise broken(f"{file} can't be read ({error})") from error
    if policy.sha256 != chosen:
        raise broken(f"{file} was changed without `carl ledger policy set`")
    return policy


def chosen_hash() -> str | None:
    with transaction() as db:
        row = db.execute("SELECT sha256 FROM policy").fetchone()
    return str(row[0]) if row else None


def put_in_force(policy: Policy | None) -> None:
    """None is the default."""
    with transaction() as db:
        if policy:
            folder = user_state() / "policies"
            folder.mkdir(mode=0o700, exist_ok=True)
            with atomic_path(folder / f"{policy.sha256}.cedar") as scratch:
                scratch.touch(0o600)
                scratch.write_bytes(policy.text.encode())
        chosen = policy.sha256 if policy else USE_DEFAULT
        db.execute("INSERT OR REPLACE INTO policy VALUES (1, ?)", (chosen,))


def broken(fault: str) -> Refused:
    return Refused(
        "carl.policy.broken",
        f"Everything is denied, because {fault}.",
        "The person can mend it: `carl ledger policy set FILE`, or `set --default`.",
    )
