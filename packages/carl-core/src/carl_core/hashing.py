"""Content hashes and seeds that are the same on every machine."""

import hashlib
import json
from pathlib import Path


def hash_value(value: object) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, so that no random state has to be carried from step to step."""
    return int(hash_value(parts)[:15], 16)
