"""The head and tail of a process's output."""

import os
from pathlib import Path
from typing import Any

from carl_core import redaction

SIZE = 64 << 10
_NOTE = "\n[{} bytes are left out here]\n"


def of_both(paths: list[Path]) -> list[dict[str, Any]]:
    """Together they are at most `SIZE`. What one doesn't need goes to the other."""
    sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
    return [
        _preview(path, size, SIZE - min(other, SIZE // 2))
        for path, size, other in zip(paths, sizes, reversed(sizes), strict=True)
    ]


def _preview(path: Path, size: int, room: int) -> dict[str, Any]:
    if not size:
        return {"bytes": 0, "truncated": False, "preview": ""}
    with path.open("rb") as file:
        if size <= room:
            text = _text(file.read(size))
        else:
            half = (room - len(_NOTE.format(size))) // 2
            head, tail = (
                _clean_cut(file.fileno(), half)[0],
                _clean_cut(file.fileno(), size - half)[1],
            )
            tail = min(tail, size)
            text = _text(os.pread(file.fileno(), head, 0)) + _NOTE.format(tail - head)
            text += _text(os.pread(file.fileno(), size - tail, tail))
    return {"bytes": size, "truncated": size > room, "preview": text}


def _clean_cut(descriptor: int, at: int) -> tuple[int, int]:
    """The places before and after `at` that split no secret, which then couldn't be masked."""
    margin = max(redaction.longest_spelling(), 4096)
    start = max(0, at - margin)
    near = os.pread(descriptor, at - start + margin, start).decode(errors="surrogateescape")

    def offset(index: int) -> int:
        return start + len(near[:index].encode(errors="surrogateescape"))

    for first, last in redaction.spans(near):
        # Some are known only by the label before them, such as `?token=`.
        if offset(first) - 300 < at < offset(last):
            return min(at, offset(first)), offset(last)
    return at, at


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
