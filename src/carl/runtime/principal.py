"""Who is acting: the person at the terminal, or an agent."""

import os
import pwd
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal

IDENTITY_VARIABLE = "CARL_IDENTITY"


@dataclass(frozen=True)
class Principal:
    kind: Literal["person", "agent"]
    name: str
    capabilities: tuple[str, ...] = ("*",)
    """The operations that it may ask for, by name or as `data.*`."""
    project: Path | None = None
    """The folder that an agent is bound to."""
    session: str | None = None
    """An agent's chat session or note: the id of its chain, and of its allowance."""
    id: str | None = None
    """Of an agent's token."""
    parent: str | None = None
    """The id of the token that this one was exchanged for."""
    expires: int | None = None

    @property
    def label(self) -> str:
        return f"{self.kind}:{self.name}"

    @property
    def is_agent(self) -> bool:
        return self.kind == "agent"

    def can(self, operation: str) -> bool:
        return any(fnmatchcase(operation, pattern) for pattern in self.capabilities)


@cache
def person() -> Principal:
    # Not $USER, which anyone can set in order to approve their own request.
    try:
        return Principal("person", pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return Principal("person", str(os.getuid()))


def inherited_tokens() -> tuple[str, ...]:
    """Those that this process and its ancestors were given, so unsetting one sheds nothing."""
    given = [*_of_ancestors(), os.environ.get(IDENTITY_VARIABLE)]
    # Set but empty is a script whose `carl identity issue` failed. It must not become the person.
    lists = [each.split() or [""] for each in given if each is not None]
    return tuple(dict.fromkeys(token for tokens in lists for token in tokens))


@cache
def _of_ancestors() -> tuple[str, ...]:
    return tuple(_from_proc() if sys.platform == "linux" else _from_psutil())


def _from_proc() -> Iterator[str]:
    pid, prefix = os.getpid(), f"{IDENTITY_VARIABLE}=".encode()
    while pid:
        for entry in _proc_file(pid, "environ").split(b"\0"):
            if entry.startswith(prefix):
                yield entry.removeprefix(prefix).decode(errors="replace")
        # After the program's name, which may hold anything, come its state and its parent.
        fields = _proc_file(pid, "stat").rpartition(b")")[2].split()
        pid = int(fields[1]) if fields else 0


def _proc_file(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (PermissionError, FileNotFoundError, ProcessLookupError):
        # Another user's process, or one that has just ended.
        return b""


def _from_psutil() -> Iterator[str]:
    import psutil

    for process in [psutil.Process(), *psutil.Process().parents()]:
        try:
            given = process.environ().get(IDENTITY_VARIABLE)
        except (psutil.Error, OSError):
            continue
        if given is not None:
            yield given
