"""The ledger's files, and a view of them that holds still while others append and rotate."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from carl.runtime.keys import key_file
from carl.runtime.ledger.lines import LONGEST
from carl.runtime.project import user_state

CHAIN, HEAD, LOCK = "chain.jsonl", "head.json", "lock"
_ROTATED = re.compile(r"chain-([0-9]{6,})\.jsonl")
_CHUNK = 2**14


def folder() -> Path:
    return user_state() / "ledger"


def public_key_file() -> Path:
    """Written once a ledger has begun. Kept apart from it, it shows that there should be one."""
    return key_file("ledger").with_suffix(".pub")


def rotated(where: Path) -> dict[int, Path]:
    """The full files, oldest first. They never change again."""
    named = ((_ROTATED.fullmatch(path.name), path) for path in where.glob("chain-*"))
    return dict(sorted((int(found[1]), path) for found, path in named if found))


def next_rotated(where: Path) -> Path:
    return where / f"chain-{max(rotated(where), default=0) + 1:06}.jsonl"


def private(path: str, flags: int) -> int:
    """An opener for `open`."""
    return os.open(path, flags, 0o600)


def read_small(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(_CHUNK)


@contextmanager
def locked(where: Path, *, writing: bool) -> Iterator[None]:
    """The system lets go of it when its holder dies."""
    with open(where / LOCK, "ab" if writing else "rb", opener=private) as file:
        fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        try:
            yield
        finally:
            # Closing isn't enough if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def backwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """The lines before `end`, last first."""
    rest = b""
    while end:
        start = max(0, end - max(_CHUNK, len(rest)))
        rest, end = os.pread(file.fileno(), end - start, start) + rest, start
        stop = len(rest)
        while (newline := rest.rfind(b"\n", 0, stop - 1)) >= 0:
            yield rest[newline + 1 : stop]
            stop = newline + 1
        rest = rest[:stop]
        if rest and (not end or len(rest) > LONGEST):
            yield rest
            rest = b""


def forwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """The lines before `end`. One that is too long for a block comes in pieces."""
    file.seek(0)
    while line := file.readline(min(LONGEST, end)):
        end -= len(line)
        yield line


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


@dataclass
class Snapshot:
    where: Path
    head: bytes | None
    current: BinaryIO | None = None
    whole: int = 0
    """Bytes of whole lines in the current file. No append changes them."""
    fragment: bytes = b""
    """What follows them."""
    older: list[Path] | None = None
    """None for the holder of the lock, who can list them later and seldom needs to."""

    @classmethod
    def of(cls, where: Path, current: BinaryIO | None) -> "Snapshot":
        head = read_small(where / HEAD)
        if current is None:
            return cls(where, head)
        last = next(backwards(current, size := size_of(current)), b"")
        fragment = b"" if last.endswith(b"\n") else last
        return cls(where, head, current, size - len(fragment), fragment)

    def files(self) -> list[Path]:
        return list(rotated(self.where).values()) if self.older is None else self.older

    def oldest_first(self) -> Iterator[bytes]:
        for path in self.files():
            with path.open("rb") as file:
                yield from forwards(file, size_of(file))
        if self.current:
            yield from forwards(self.current, self.whole)

    def newest_first(self) -> Iterator[bytes]:
        if self.current:
            yield from backwards(self.current, self.whole)
        for path in reversed(self.files()):
            with path.open("rb") as file:
                yield from backwards(file, size_of(file))


@contextmanager
def snapshot(where: Path) -> Iterator[Snapshot]:
    """It creates nothing, and keeps writers waiting only while it is taken."""
    with ExitStack() as stack:

        def take() -> Snapshot:
            chain = where / CHAIN
            taken = Snapshot.of(
                where, stack.enter_context(chain.open("rb")) if chain.is_file() else None
            )
            taken.older = taken.files()
            return taken

        taken = None if (where / LOCK).is_file() else take()
        # Looked for again, since the very first append may have begun meanwhile.
        if taken is None or (where / LOCK).is_file():
            with locked(where, writing=False):
                taken = take()
        yield taken
