"""Making a tool's environment. Until it is whole, nothing points to it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from carl.runtime import children, locking
from carl.runtime.operation import Context, Event
from carl.train.backends.environments import FORMAT, RECORD, Environment, Tool
from carl_core.errors import CarlError
from carl_core.files import write_json
from carl_core.redaction import excerpt, mask

_IMPORT = "import sys; __import__(sys.argv[1])"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_PROGRESS = ("Collecting", "Building wheels", "Installing collected")


def install(tool: Tool, context: Context) -> Environment:
    """It does nothing if the environment is there, with today's pins."""
    with _alone(tool):
        _clear(tool)
        if found := tool.made():
            return found
        # Its scripts hold its path, so it is built where it will stay.
        folder = Path(tempfile.mkdtemp(prefix="env-", dir=tool.home))
        built = Environment(folder / "bin" / "python")
        try:
            _build(tool, built, context)
            record = {"format": FORMAT, "folder": folder.name, "pins": [*tool.pins]}
            write_json(tool.home / RECORD, record)
        except BaseException:
            shutil.rmtree(folder)
            raise
        _clear(tool)
        return built


def _alone(tool: Tool) -> AbstractContextManager[None]:
    tool.home.mkdir(parents=True, exist_ok=True)
    message, hint = f"Another carl is installing {tool.name}.", "Wait for it to finish."
    return locking.alone(tool.home, CarlError("carl.backend.busy", message, hint))


def _clear(tool: Tool) -> None:
    """Of what a killed install left, and of an environment that the record no longer names."""
    record = (tool.home / RECORD).read_bytes() if (tool.home / RECORD).exists() else b""
    for folder in tool.home.glob("env-*"):
        if f'"{folder.name}"'.encode() not in record:
            shutil.rmtree(folder)


def _build(tool: Tool, built: Environment, context: Context) -> None:
    folder = built.python.parent.parent
    context.emit(Event("info", f"Installing {shlex.join(tool.pins)} in {folder}"))
    # Isolated, or pip would take what is on PYTHONPATH for installed.
    _run(tool, [sys.executable, "-I", "-m", "venv", str(folder)], context)
    _run(tool, [str(built.python), "-I", "-u", "-m", "pip", "install", *tool.pins], context)
    if not built.version_of(tool.distribution):
        raise _failed(tool, f"pip finished, but put no {tool.distribution} in {folder}.")
    if tool.module:
        context.emit(Event("activity", f"Importing {tool.module}"))
        # In its own folder, since importing may write a cache there.
        _run(tool, [str(built.python), "-I", "-c", _IMPORT, tool.module], context, cwd=folder)


def _run(tool: Tool, command: Sequence[str], context: Context, cwd: Path | None = None) -> None:
    last = deque[str](maxlen=5)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env=children.for_an_installer(context) | _OFFLINE | dict(tool.quiet),
        text=True,
        errors="replace",
        # So that a build that it started can be ended with it.
        start_new_session=True,
    ) as process:
        try:
            for line in filter(None, map(str.strip, process.stdout or ())):
                last.append(excerpt(mask(line), 300))
                if line.startswith(_PROGRESS):
                    context.emit(Event("activity", excerpt(mask(line), 100)))
            process.wait()
        except BaseException:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    if process.returncode:
        raise _failed(tool, "\n".join(last))


def _failed(tool: Tool, why: str) -> CarlError:
    return CarlError(
        "carl.backend.install_failed",
        f"Installing {tool.name} failed, and nothing of it was kept:\n{why}",
        f"Mend that and try again, or install it yourself and set {tool.variable} to its Python.",
    )
