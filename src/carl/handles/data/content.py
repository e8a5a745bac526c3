"""The bytes behind a data handle, while they are in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from carl.handles.data.opening import VAULT
from carl.handles.data.safe_files import open_regular
from carl.handles.table import Record, holder
from carl.runtime.operation import Context, Use
from carl_core.errors import InputError, Refused
from carl_core.paths import real
from carl_core.vault import Handle

PREVIEW = 64 * 1024
LONGEST_READ = 16 * 1024 * 1024
CHUNK = 1 << 20


@dataclass(frozen=True)
class Content:
    handle: Handle[Record]
    record: Record
    file: BinaryIO
    stat: os.stat_result
    """As it was opened. What is appended after that isn't read."""

    @property
    def size(self) -> int:
        return self.stat.st_size

    def read(self, start: int, end: int) -> bytes:
        start, end = max(start, 0), min(end, self.size)
        return os.pread(self.file.fileno(), end - start, start) if end > start else b""

    def chunks(self) -> Iterator[bytes]:
        return (self.read(at, at + CHUNK) for at in range(0, self.size, CHUNK))

    @property
    def is_gzip(self) -> bool:
        return self.read(0, 2) == b"\x1f\x8b"


def origin(record: Record) -> Path | None:
    """The user's file that the bytes are, or were made from, as its path resolves now."""
    return real(record["origin"]) if "origin" in record else None


def uses(context: Context, reference: str) -> Iterator[Use]:
    yield Use("read")
    try:
        record = VAULT.find(reference, holder(context)).value
    except (InputError, Refused):
        # The operation meets the same refusal, and there it is recorded as a use.
        return
    if record and (path := origin(record)):
        yield Use("read", path)


@contextmanager
def opened(context: Context, reference: str, purpose: str) -> Iterator[Content]:
    handle, record = VAULT.use_handle(reference, holder(context), purpose)
    if path := origin(record):
        # Asked again, since the path may have changed since the gate looked.
        context.require(Use("read", path))
    if path is None or record["source"] != "file":
        path = Path(record["path"])
    with open_regular(path) as file:
        yield Content(handle, record, file, os.fstat(file.fileno()))


def too_much(what: str, hint: str) -> InputError:
    return InputError(
        "carl.handle.too_large",
        f"{what}, and a read is at most 16 MB ({LONGEST_READ} bytes).",
        hint,
    )
