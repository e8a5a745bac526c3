"""Starting a page's host, and talking to it: one line of JSON each way, over a private socket."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from carl.handles.table import Record
from carl.runtime import children
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError, Refused

SOCKET, LOG = "socket", "log"
ACTION_SECONDS = 60
"""The host gives up on an action after this long."""
CLOSING_SECONDS = 10
_ERRORS = {kind.exit_code: kind for kind in (InputError, Refused)}


def new_record() -> Record:
    # Not under the state: a socket's path has about 100 bytes, and Chromium makes one in here too.
    short = len(os.fsencode(tempfile.gettempdir())) <= 30
    folder = tempfile.mkdtemp(prefix="carl-page-", dir=None if short else "/tmp")
    return {"folder": folder, "key": os.urandom(16).hex()}


def start(context: Context, record: Record, job: dict[str, Any]) -> int:
    """Returns its process id at once. What is asked of it waits until it is ready."""
    folder = Path(record["folder"])
    kept = {k: v for k, v in children.for_an_errand().items() if not k.lower().endswith("_proxy")}
    with socket.socket(socket.AF_UNIX) as listener, (folder / LOG).open("wb") as log:
        listener.bind(str(folder / SOCKET))
        listener.listen()
        host = subprocess.Popen(
            [sys.executable, "-P", "-m", "carl.handles.browser.host"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=kept | context.inherited() | {"TMPDIR": str(folder)},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        given = json.dumps(record | job | {"listener": listener.fileno()}).encode()
    assert host.stdin
    with host.stdin:
        host.stdin.write(given)
    threading.Thread(target=host.wait, daemon=True).start()
    return host.pid


def ask(context: Context, record: Record, request: dict[str, Any]) -> dict[str, Any] | None:
    """None if the host is gone."""
    try:
        received = _exchange(record, request, 2 * ACTION_SECONDS, context.poll)
    except TimeoutError as error:
        raise stuck() from error
    if not received.endswith(b"\n"):
        return None
    reply: dict[str, Any] = json.loads(received)
    return reply


def as_fault(error: CarlError) -> dict[str, Any]:
    return {**error.to_dict(), "exit_code": error.exit_code}


def raised(fault: dict[str, Any]) -> CarlError:
    return _ERRORS.get(fault["exit_code"], CarlError)(
        fault["code"], fault["message"], fault["hint"]
    )


def stuck() -> CarlError:
    return CarlError(
        "carl.browser.timed_out",
        "The page doesn't respond.",
        "Try again. `carl browser navigate` stops it, and goes to a URL or reloads.",
    )


def is_running(record: Record) -> bool:
    if line := _connected(record):
        line.close()
    return line is not None


def end(record: Record) -> None:
    try:
        # The host says nothing to this. The line closes when it has ended.
        _exchange(record, {"do": "close"}, CLOSING_SECONDS, lambda: None)
    except TimeoutError:
        # It still holds the socket, so the id is still its own. Chromium ends when its pipe closes.
        with suppress(ProcessLookupError):
            os.killpg(record["pid"], signal.SIGKILL)
    if _is_ours(record):
        shutil.rmtree(record["folder"], ignore_errors=True)


def _exchange(
    record: Record, request: dict[str, Any], seconds: float, poll: Callable[[], None]
) -> bytes:
    if not (line := _connected(record)):
        return b""
    pieces, deadline = [], time.monotonic() + seconds
    with line, suppress(ConnectionError):
        line.settimeout(seconds)
        line.sendall(json.dumps(request | {"key": record["key"]}).encode() + b"\n")
        line.settimeout(0.2)
        while time.monotonic() < deadline:
            poll()
            with suppress(TimeoutError):
                pieces.append(line.recv(1 << 20))
                if not pieces[-1]:
                    break
        else:
            raise TimeoutError
    return b"".join(pieces)


def _connected(record: Record) -> socket.socket | None:
    if not _is_ours(record):
        return None
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(str(Path(record["folder"], SOCKET)))
    except (FileNotFoundError, ConnectionError):
        line.close()
        return None
    return line


def _is_ours(record: Record) -> bool:
    """Once the host has removed its folder, another user could make one of that name."""
    try:
        return os.lstat(record["folder"]).st_uid == os.getuid()
    except FileNotFoundError:
        return False
