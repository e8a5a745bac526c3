"""Stands between CARL and a server, and ends all that the server started when either one goes.

Run as `python -m carl.agent.servers.keeper PARENT COMMAND...`.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

from carl.handles.processes.supervisor import family

LONGEST_MESSAGE = 16 << 20
TICK = 0.05
TIME_TO_END = 1.0


def main() -> None:
    parent, command = int(sys.argv[1]), sys.argv[2:]
    family.prctl(family.PR_SET_CHILD_SUBREAPER, 1)
    over, faults = threading.Event(), list[str]()
    signal.signal(signal.SIGTERM, lambda *_: faults.append(""))
    try:
        server = subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)
    except OSError as error:
        sys.exit(f"[{command[0]} can't be started: {error.strerror}]")
    threading.Thread(target=_relay, args=(server.stdout, faults, over), daemon=True).start()
    while server.poll() is None and os.getppid() == parent and not faults:
        time.sleep(TICK)
    status = server.poll()
    _end_all(server)
    over.wait(TIME_TO_END)
    if said := " ".join(faults).strip() if status is None else f"exited with status {status}":
        with suppress(BrokenPipeError):
            os.write(2, f"\n[it {said}]\n".encode())
    # The relay may still hold stdout's lock, for which an orderly exit would wait.
    os._exit(0)


def _relay(source: IO[bytes], faults: list[str], over: threading.Event) -> None:
    """The SDK would gather a line of any length."""
    with suppress(BrokenPipeError):
        while line := source.readline(LONGEST_MESSAGE + 1):
            if len(line) > LONGEST_MESSAGE:
                faults.append("was stopped for a message of over 16 MiB")
                break
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
    over.set()


def _end_all(server: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline, told = time.monotonic() + TIME_TO_END / 2, set[int]()
        while (left := family.members(server.pid)) and time.monotonic() < deadline:
            for pid in {each.pid for each in left} - told:
                family.send(pid, number)
                told.add(pid)
            time.sleep(TICK / 5)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


if __name__ == "__main__":
    main()
