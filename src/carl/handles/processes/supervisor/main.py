"""Start one child, watch it, and end all that it started.

CARL writes the orders as one line of JSON on stdin. One more byte means stop, and so does the end
of the pipe, which comes however CARL dies. The answers are two lines: the start, and the ending.
"""

import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypedDict

from . import family, folders
from .capture import Capture

GRACE_SECONDS = 2
KILL_SECONDS = 10
CHECK_SECONDS = 0.25
SPARE_THREADS = 1024
MB = 1 << 20
STOP, LET_GO = b"s", b"g"


class Orders(TypedDict):
    parent: int
    argv: list[str]
    program: str
    environment: dict[str, str]
    cwd: str
    folder: str
    """Holds the scratch folder. It is removed once CARL has let go."""
    stdin: str
    outputs: list[str]
    output_cap: int
    secrets: list[str]
    timeout: float
    limits: dict[str, int | None]
    sandboxed: bool
    descriptors: list[int]
    placeholders: list[str]


class Ending(TypedDict):
    status: str
    reason: str | None
    exit_code: int | None
    seconds: float
    dropped: list[int]


class Watch:
    def __init__(self, orders: Orders, signals: int) -> None:
        self.orders, self.signals = orders, signals
        secrets = [os.fsencode(each) for each in orders["secrets"]]
        self.captures = [Capture(path, orders["output_cap"], secrets) for path in orders["outputs"]]
        self.told_to_stop = False
        self.exit_code: int | None = None
        self.began = time.monotonic()
        pipes = [os.pipe() for _ in self.captures]
        self.open = {pipe[0]: each for pipe, each in zip(pipes, self.captures, strict=True)}
        with Path(orders["stdin"]).open("rb") as stdin:
            self.child = subprocess.Popen(
                orders["argv"],
                executable=orders["program"],
                cwd=orders["cwd"],
                env=orders["environment"],
                stdin=stdin,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                pass_fds=orders["descriptors"],
                start_new_session=True,
                preexec_fn=self._restrict,
            )
        for _, written in pipes:
            os.close(written)

    def _restrict(self) -> None:
        family.prctl(family.PR_SET_PDEATHSIG, signal.SIGKILL)
        limits = self.orders["limits"]
        wanted = {resource.RLIMIT_CORE: (0, 0)}
        # Not the address space, of which runtimes reserve far more than they use.
        if (memory := limits["memory_mb"]) and sys.platform == "linux":
            wanted[resource.RLIMIT_DATA] = (memory * MB, memory * MB)
        if seconds := limits["cpu_seconds"]:
            wanted[resource.RLIMIT_CPU] = (seconds, seconds + 1)
        if disk := limits["disk_mb"]:
            wanted[resource.RLIMIT_FSIZE] = (disk * MB, disk * MB)
        if processes := limits["processes"]:
            # The kernel counts all of the user's threads, so this only holds until the next check.
            most = family.threads_on_machine() + processes + SPARE_THREADS
            wanted[resource.RLIMIT_NPROC] = (most, most)
        for kind, (soft, hard) in wanted.items():
            ceiling = resource.getrlimit(kind)[1]
            ceiling = hard if ceiling == resource.RLIM_INFINITY else ceiling
            resource.setrlimit(kind, (min(soft, ceiling), min(hard, ceiling)))

    def until_the_end(self) -> Ending:
        try:
            status, reason = self._wait()
            if status != "over_limit":
                self._ask_to_end()
        finally:
            survivors = self._kill()
        seconds = time.monotonic() - self.began
        # Bounded, since a survivor could write for ever.
        for _ in range(64):
            self._listen(0)
        for capture in self.captures:
            capture.close()
        if survivors:
            reason = f"{reason or ''} Processes {survivors} could not be ended.".lstrip()
        faults = [capture.fault for capture in self.captures]
        reason = " ".join(dict.fromkeys(filter(None, [reason, *faults]))) or None
        dropped = [capture.dropped for capture in self.captures]
        return Ending(
            status=status, reason=reason, exit_code=self.exit_code, seconds=seconds, dropped=dropped
        )

    def _wait(self) -> tuple[str, str | None]:
        timeout, limits = self.orders["timeout"], self.orders["limits"]
        check_at = self.began + CHECK_SECONDS
        while self.exit_code is None:
            now = time.monotonic()
            # A fork of CARL can hold the pipe open after CARL itself has gone.
            if self.told_to_stop or os.getppid() != self.orders["parent"]:
                return "stopped", "It was told to stop."
            if now >= self.began + timeout:
                return "timed_out", f"It was still running after {timeout:g} s."
            if now >= check_at:
                if excess := self._excess():
                    return "over_limit", excess
                # Measuring a large folder is slow, and takes at most a fifth of the time.
                check_at = time.monotonic() + max(CHECK_SECONDS, 4 * (time.monotonic() - now))
            self._listen(min(CHECK_SECONDS, self.began + timeout - now))
        if self.exit_code == 128 + signal.SIGXCPU and limits["cpu_seconds"]:
            return "over_limit", f"It used more than {limits['cpu_seconds']} s of CPU time."
        if self.exit_code == 128 + signal.SIGXFSZ and limits["disk_mb"]:
            return "over_limit", f"It wrote a file of more than {limits['disk_mb']} MB."
        return "exited", None

    def _excess(self) -> str | None:
        limits = self.orders["limits"]
        members = family.members(self.child.pid) if any(limits.values()) else []
        # Two of them are bubblewrap's.
        if (most := limits["processes"]) and len(members) - 2 * self.orders["sandboxed"] > most:
            return f"It ran more than {most} processes at once."
        if (
            (most := limits["memory_mb"])
            and sum(each.memory for each in members) > most * MB
            and sum(map(family.own_memory, members)) > most * MB
        ):
            return f"It used more than {most} MB of memory."
        folder, pids = self.orders["folder"], [each.pid for each in members]
        if (most := limits["disk_mb"]) and folders.bytes_used(folder, pids) > most * MB:
            return f"It put more than {most} MB in its scratch folder and temporary files."
        return None

    def _listen(self, seconds: float) -> None:
        watched = [self.signals, *self.open, *([] if self.told_to_stop else [0])]
        for ready in select.select(watched, [], [], seconds)[0]:
            if ready == 0:
                self.told_to_stop = True
            elif ready == self.signals:
                self.told_to_stop |= any(each != signal.SIGCHLD for each in os.read(ready, 4096))
                self._reap()
            elif not self.open[ready].take(ready):
                del self.open[ready]

    def _reap(self) -> bool:
        """Whether any child is left."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.child.pid:
                    code = self.child.returncode = os.waitstatus_to_exitcode(ended[1])
                    self.exit_code = code if code >= 0 else 128 - code
            return True
        return False

    def _anyone_left(self) -> bool:
        # On Linux every orphan becomes our child, so with no child there is no descendant.
        return self._reap() or (sys.platform != "linux" and bool(self._pids()))

    def _pids(self) -> list[int]:
        return [each.pid for each in family.members(self.child.pid)]

    def _ask_to_end(self) -> None:
        for pid in self._pids() if self._anyone_left() else []:
            # Ending bubblewrap would kill the program before it could tidy up.
            if not (self.orders["sandboxed"] and pid == self.child.pid):
                family.send(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._anyone_left() and time.monotonic() < deadline:
            self._listen(0.05)

    def _kill(self) -> list[int]:
        """Returns any that outlast it, such as one that became another user's."""
        deadline = time.monotonic() + KILL_SECONDS
        while self._anyone_left():
            if time.monotonic() > deadline:
                return self._pids()
            for pid in [-self.child.pid, *self._pids()]:
                family.send(pid, signal.SIGKILL)
            time.sleep(0.005)
        return []


def _answer(message: object) -> None:
    # With CARL gone there is nobody to tell, and still the tidying to do.
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(message).encode() + b"\n")


def _read_orders() -> Orders:
    line = b""
    while not line.endswith(b"\n"):
        if not (chunk := os.read(0, 1 << 16)):
            sys.exit("CARL ended before it gave its orders.")
        line += chunk
    orders: Orders = json.loads(line)
    return orders


def main() -> None:
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    orders = _read_orders()
    with ExitStack() as stack:
        stack.callback(folders.remove, orders["folder"])
        try:
            family.prctl(family.PR_SET_CHILD_SUBREAPER, 1)
            for folder in orders["placeholders"]:
                stack.enter_context(folders.placeholder(Path(folder)))
            watch = Watch(orders, signals)
        except OSError as error:
            _answer({"error": str(error)})
            return
        _answer({"pid": watch.child.pid})
        _answer(watch.until_the_end())
        # CARL takes what it wants from the scratch folder, and then lets go.
        while os.getppid() == orders["parent"]:
            if select.select([0], [], [], CHECK_SECONDS)[0] and os.read(0, 1) != STOP:
                break
