"""Everything that descends from this process."""

import ctypes
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)
"""It has just ended, or is another user's."""


class Member(NamedTuple):
    pid: int
    parent: int
    group: int
    memory: int


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux" and ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def from_proc() -> Iterator[Member]:
    page = os.sysconf("SC_PAGE_SIZE")
    for entry in os.scandir("/proc"):
        if entry.name.isdigit():
            # After the program's name, which may hold anything, come its state and its parent.
            fields = _proc_file(int(entry.name), "stat").rpartition(b")")[2].split()
            if fields:
                yield Member(
                    int(entry.name), int(fields[1]), int(fields[2]), int(fields[21]) * page
                )


def from_ps() -> Iterator[Member]:
    command = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "rss=", "-o", "stat="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={"PATH": os.defpath}) as ps:
        table = ps.communicate()[0]
    for pid, parent, group, kilobytes, state in map(bytes.split, table.splitlines()):
        if int(pid) != ps.pid and not state.startswith(b"Z"):
            yield Member(int(pid), int(parent), int(group), int(kilobytes) * 1024)


def members(
    group: int,
    everyone: Callable[[], Iterator[Member]] = from_proc if sys.platform == "linux" else from_ps,
) -> list[Member]:
    """Where orphans can't be adopted, the group still finds those that stayed in it."""
    children: dict[int, list[Member]] = defaultdict(list)
    for each in everyone():
        children[os.getpid() if each.group == group else each.parent].append(each)
    found = children.pop(os.getpid(), [])
    for each in found:
        found += children.pop(each.pid, [])
    return found


def own_memory(member: Member) -> int:
    """With shared pages divided among their users, so that a fork doesn't count double."""
    for line in _proc_file(member.pid, "smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            return int(line.split()[1]) * 1024
    return member.memory


def threads_on_machine() -> int:
    if sys.platform != "linux":
        return sum(1 for _ in from_ps())
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])


def send(pid: int, number: int) -> None:
    with suppress(*GONE):
        os.kill(pid, number)


def _proc_file(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except GONE:
        return b""
