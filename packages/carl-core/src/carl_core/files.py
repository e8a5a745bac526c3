"""Writes that a kill or a full disk can't leave half done."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path, for a file or a folder, that takes the place of `path` on success."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
        if path.is_dir():
            shutil.rmtree(path)
        scratch.replace(path)
    finally:
        _remove(scratch)


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """It goes with the process, so a kill leaves nothing to clear. May raise BlockingIOError."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def remove_partial_writes(folder: Path) -> None:
    """Clear what a killed writer left behind. Only the folder's one owner may call this."""
    for scratch in folder.glob(".*.partial"):
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_private(path: Path, text: str) -> None:
    """Nobody else can read it at any moment."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_text(text, encoding="utf-8")


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON: NaN and the infinities, which other parsers reject, become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def write_json(path: Path, value: object) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_lines(path: Path, values: Iterable[object]) -> None:
    write_text(path, "".join(to_json(value) + "\n" for value in values))


def append_line(path: Path, value: object) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(to_json(value) + "\n")


def drop_half_line(path: Path) -> None:
    """Before adding to a log: a kill may have left part of a line. Only its one writer may."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_lines(path: Path, offset: int = 0) -> tuple[list[Any], int]:
    """The whole JSON lines after `offset`, and where they end. A line being written is left."""
    if not path.exists():
        return [], offset
    with path.open("rb") as file:
        file.seek(offset)
        whole, newline, _ = file.read().rpartition(b"\n")
    return [json.loads(line) for line in whole.splitlines()], offset + len(whole + newline)
