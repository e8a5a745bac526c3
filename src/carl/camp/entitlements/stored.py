"""The small versioned files of this package."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carl.camp import session as sessions
from carl_core.errors import too_new
from carl_core.files import locked, to_json, write_private

FORMAT, LARGEST = 1, 64 << 10
DAMAGE = (ValueError, LookupError, TypeError, RecursionError)
"""What reading a damaged one, or using what it holds, may raise."""


def read(file: Path) -> dict[str, Any] | None:
    if not file.exists():
        return None
    if not file.is_file() or file.stat().st_size > LARGEST:
        raise ValueError(f"{file} is no small file")
    found: dict[str, Any] = json.loads(file.read_bytes())
    if found["format"] > FORMAT:
        raise too_new(file, found["format"], FORMAT)
    return found


def write(file: Path, fields: Mapping[str, object]) -> None:
    write_private(file, to_json({"format": FORMAT, **fields}))


@contextmanager
def together() -> Iterator[None]:
    """The session, the pin and the cache change as one. It is never held over a request."""
    with locked(sessions.file().parent):
        yield
