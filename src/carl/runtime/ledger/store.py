"""Appending. Every write is ordered so that a kill just after it leaves a valid ledger."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carl.runtime.keys import signing_key
from carl.runtime.ledger import layout, lines, tail
from carl.runtime.ledger.layout import CHAIN, HEAD, Snapshot
from carl.runtime.ledger.lines import Head
from carl_core.errors import CarlError
from carl_core.steps import Step

ROTATE_BYTES = 10_000_000
ROOM_BYTES = 2**17
"""Enough for the largest block that the gate makes, and its head."""


def append(step: Step) -> dict[str, Any]:
    """The block, with its hash. It is on the disk when this returns."""
    with _writing() as (where, key, found):
        line = lines.block_line(step, found.end, key, found.damage)
        if len(line) > lines.LONGEST:
            raise CarlError(
                "carl.ledger.too_large",
                f"Step {step.id} takes {len(line)} bytes, and a block holds {lines.LONGEST}.",
                "Record it through a chain, which cuts a step down.",
            )
        head = Head(found.end.blocks + 1, lines.digest(line))
        if (size := (where / CHAIN).stat().st_size) > 0 and size + len(line) > ROTATE_BYTES:
            (where / CHAIN).rename(layout.next_rotated(where))
        # The head takes its room first, so that a full disk stops both or neither.
        with _replacing(where / HEAD, lines.head_line(head, key)), _open_chain(where) as chain:
            _extend(chain, line)
    return {**json.loads(line), "hash": head.hash}


def check_writable() -> None:
    """Raises unless a block could be appended now. The gate asks before the work."""
    with _writing() as (where, _, _), tempfile.TemporaryFile(dir=where) as trial:
        trial.write(os.urandom(ROOM_BYTES))


@contextmanager
def _writing() -> Iterator[tuple[Path, Ed25519PrivateKey, tail.Tail]]:
    where = layout.folder()
    try:
        where.mkdir(mode=0o700, parents=True, exist_ok=True)
        with layout.locked(where, writing=True):
            key = signing_key("ledger")
            if not layout.public_key_file().exists():
                _begin(where, key)
            yield where, key, _settle(where, key)
    except OSError as error:
        raise CarlError(
            "carl.ledger.unwritable",
            f"The ledger in {where} can't be written: {error.strerror or error}.",
            "Free some disk space, or check that the folder and its files are yours to write.",
        ) from error


def _begin(where: Path, key: Ed25519PrivateKey) -> None:
    """A head comes before any block, so that blocks without one always mean that it was lost."""
    if not (where / HEAD).exists() and not any(where.glob("chain*.jsonl")):
        _replace(where / HEAD, lines.head_line(lines.EMPTY, key))
        _sync(where.parent)
    _replace(layout.public_key_file(), f"{lines.key_text(key)}\n".encode())


def _settle(where: Path, key: Ed25519PrivateKey) -> tail.Tail:
    """Finish what a killed writer began. Anything else that is wrong stays as it is."""
    with _open_chain(where) as file:
        chain = Snapshot.of(where, file)
        found = tail.find(chain, lines.key_text(key))
        if chain.fragment and not found.damage and lines.is_torn(chain.fragment, found.end):
            file.truncate(chain.whole)
            os.fsync(file.fileno())
        elif chain.fragment:
            # With the space, a line that lost only its newline doesn't become whole again.
            _extend(file, b" \n")
        if found.behind:
            # So the head is never more than one block behind, and an older one stands out.
            os.fsync(file.fileno())
            _replace(where / HEAD, lines.head_line(found.end, key))
    return found


@contextmanager
def _open_chain(where: Path) -> Iterator[BinaryIO]:
    new = not (where / CHAIN).exists()
    with open(where / CHAIN, "a+b", buffering=0, opener=layout.private) as file:
        if new:
            _sync(where)
        yield file


def _extend(file: BinaryIO, data: bytes) -> None:
    size = layout.size_of(file)
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        file.truncate(size)
        raise


@contextmanager
def _replacing(path: Path, data: bytes) -> Iterator[None]:
    """Unlike `atomic_path`: private from the first byte, and the rename outlasts a power cut."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with open(scratch, "wb", buffering=0, opener=layout.private) as file:
            _extend(file, data)
        yield
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    _sync(path.parent)


def _replace(path: Path, data: bytes) -> None:
    with _replacing(path, data):
        pass


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
