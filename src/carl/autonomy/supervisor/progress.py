"""The project's progress file, for the next sitting, the next note and the person."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from carl.runtime.operation import Context
from carl_core.errors import CarlError, as_carl_error
from carl_core.redaction import excerpt, mask

NAME = Path(".carl", "progress.md")
SEARCHED = 256 << 10
TOLD = 3000
LONGEST_LINE = 600


@dataclass
class Progress:
    root: Path
    note: str
    context: Context

    def read(self) -> str:
        """Its last entries, and whatever the person has written after them."""
        with self._warning("read"), self._opened() as file:
            text = _end(file)
            start = text.find("\n## ", len(text) - TOLD) if len(text) > TOLD else 0
            return mask(text[start if start >= 0 else -TOLD :]).strip()
        return ""

    def append(
        self,
        moment: str,
        done: Sequence[str] = (),
        in_progress: Sequence[str] = (),
        next: Sequence[str] = (),
        surprises: Sequence[str] = (),
    ) -> None:
        """A stage that is taken again after a crash gives the same `moment`, and adds nothing."""
        key = f"note {self.note[:8]}, {moment}"
        lines = [f"\n## {time.strftime('%Y-%m-%d %H:%M')}, {key}\n"]
        parts = {"DONE": done, "IN_PROGRESS": in_progress, "NEXT": next, "SURPRISES": surprises}
        for label, items in parts.items():
            lines += [f"- {label}: {_as_text(each)}" for each in items or ["nothing"]]
        with self._warning("written"), self._opened() as file:
            if not re.search(rf"(?m)^## .*, {re.escape(key)}$", _end(file)):
                file.write("\n".join([*lines, ""]).encode(errors="replace"))

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        path = self.root / NAME
        # A cloned project may hold a link to any file of the user's.
        if path.parent.is_symlink() or path.is_symlink():
            raise CarlError("carl.progress.unusable", "It is reached through a link.")
        path.parent.mkdir(exist_ok=True)
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with os.fdopen(os.open(path, flags, 0o666), "a+b", buffering=0) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise CarlError("carl.progress.unusable", "It isn't a plain file.")
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    @contextmanager
    def _warning(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (CarlError, OSError) as cause:
            message = f"{NAME} can't be {verb}. {as_carl_error(cause).message}"
            hint = "The note goes on without it."
            self.context.warn_of(CarlError("carl.progress.unusable", message, hint))


def _end(file: BinaryIO) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - SEARCHED))
    return file.read().decode(errors="replace").replace("\r\n", "\n")


def _as_text(given: str) -> str:
    """One line, with nothing that a terminal or a Markdown viewer would act on."""
    line = " ".join("".join(each if each.isprintable() else " " for each in given).split())
    return re.sub(r"([\\<\[])", r"\\\1", excerpt(line, LONGEST_LINE))
