"""The system's clipboard. A value reaches its tool on stdin, never as an argument.

Run as a module, it waits, and then clears the clipboard if that still holds the value.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import NamedTuple

from carl_core.errors import CarlError

WAIT_SECONDS = 10
_KEPT = ("PATH", "HOME", "DISPLAY", "XAUTHORITY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "TMPDIR")


class Tool(NamedTuple):
    needs: str
    """A variable that must be set."""
    copy: str
    paste: str
    clear: str


TOOLS = {
    "pbcopy": Tool("PATH", "pbcopy", "pbpaste", "pbcopy"),
    "wl-copy": Tool("WAYLAND_DISPLAY", "wl-copy", "wl-paste --no-newline", "wl-copy --clear"),
    "xclip": Tool(
        "DISPLAY", "xclip -sel clipboard", "xclip -sel clipboard -o", "xclip -sel clipboard"
    ),
    "xsel": Tool("DISPLAY", "xsel -b -i", "xsel -b -o", "xsel -b -c"),
}


def find_tool() -> str:
    for name, tool in TOOLS.items():
        if os.environ.get(tool.needs) and shutil.which(name):
            return name
    raise CarlError(
        "carl.clipboard.unavailable",
        "There is no clipboard here.",
        "It takes pbcopy; or wl-copy and WAYLAND_DISPLAY; or xclip or xsel, and DISPLAY.",
    )


def copy(name: str, value: str, clear_after: float, inherited: Mapping[str, str]) -> bool:
    """Whether it will be cleared."""
    # pbcopy takes its encoding from the locale.
    env = {key: os.environ[key] for key in _KEPT if key in os.environ} | {"LANG": "en_US.UTF-8"}
    env |= inherited
    _run(TOOLS[name].copy, value.encode(), env)
    if not clear_after or not shutil.which(TOOLS[name].paste.split()[0]):
        return False
    salt = os.urandom(16).hex()
    # It outlives this command, so it gets a digest and not the value.
    order = json.dumps([name, clear_after, salt, _digest(salt, value.encode())])
    try:
        subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=order.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=env | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            start_new_session=True,
            check=True,
        )
    except subprocess.CalledProcessError:
        return False
    return True


def _run(command: str, given: bytes, env: Mapping[str, str]) -> None:
    # These tools leave a child to serve the clipboard, which would hold a pipe open.
    with tempfile.TemporaryFile() as errors:
        try:
            subprocess.run(
                command.split(),
                input=given,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd="/",
                env=env,
                start_new_session=True,
                timeout=WAIT_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            errors.seek(0)
            said = errors.read(4096).decode(errors="replace").strip()
            if given:
                said = said.replace(given.decode(), "…")
            raise CarlError(
                "carl.clipboard.failed",
                f"{command.split()[0]} failed: {said or error}",
                "Run this in your desktop session.",
            ) from error


def _digest(salt: str, value: bytes) -> str:
    return hashlib.sha256(salt.encode() + value).hexdigest()


def _clear_later() -> None:
    name, seconds, salt, digest = json.load(sys.stdin)
    if os.fork():
        return
    time.sleep(seconds)
    paste = TOOLS[name].paste.split()
    held = subprocess.run(paste, capture_output=True, timeout=WAIT_SECONDS, check=True).stdout
    if _digest(salt, held) == digest:
        _run(TOOLS[name].clear, b"", os.environ)


if __name__ == "__main__":
    _clear_later()
