"""This side of the process in which a model plays."""

import json
import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from carl.autonomy.suite.attempt import Attempt, Caps
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.task import Task
from carl.llm import choosing
from carl.runtime import children
from carl.runtime.models import find_model
from carl.runtime.operation import Context
from carl.runtime.settings import SETTINGS, setting
from carl_core.errors import CarlError
from carl_core.redaction import mask

TICK = 0.1
GRACE = 1800
"""Seconds beyond a task's own, which the process keeps itself. A model may have to be fetched."""
TIME_TO_END = 10


class Host:
    def __init__(self, context: Context, choice: choosing.Choice) -> None:
        self._context, self._choice = context, choice
        self._settings = _settings(context, choice)
        self._child: subprocess.Popen[bytes] | None = None
        self._output = TemporaryFile()  # noqa: SIM115 - until `close`

    def attempt(
        self, who: Contestant, task: Task, caps: Caps, project: Path, home: Path
    ) -> Attempt:
        job = {"task": task.name, "project": str(project), "caps": caps.shown()}
        job |= {"without": [*filter(None, [who.without])], "texts": dict(who.texts)}
        job |= {"environment": self._settings | {"CARL_HOME": str(home)}}
        child = self._child = self._child or self._start(home)
        assert child.stdin and child.stdout
        try:
            # If it has died, that shows below, with its last words.
            with suppress(BrokenPipeError):
                child.stdin.write(f"{json.dumps(job)}\n".encode())
                child.stdin.flush()
            deadline = time.monotonic() + caps.seconds + GRACE
            while not select.select([child.stdout], [], [], TICK)[0]:
                self._context.poll()
                if time.monotonic() > deadline:
                    raise self._lost("stopped answering")
            if not (line := child.stdout.readline()).endswith(b"\n"):
                raise self._lost(f"ended with status {child.wait()}")
        except BaseException:
            self._end()
            raise
        return Attempt(**json.loads(line))

    def close(self) -> None:
        self._end()
        self._output.close()

    def _start(self, home: Path) -> "subprocess.Popen[bytes]":
        own = {f"CARL_{name.upper()}" for name in SETTINGS}
        with children.for_carl(self._context) as inherited:
            kept = {name: it for name, it in inherited.environment.items() if name not in own}
            kept |= {
                "CARL_HOME": str(home),
                "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
            }
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "carl.autonomy.suite"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output,
                env=kept,
                pass_fds=inherited.descriptors,
                start_new_session=True,
            )

    def _end(self) -> None:
        child, self._child = self._child, None
        if not child:
            return
        try:
            child.communicate(timeout=TIME_TO_END)
        except subprocess.TimeoutExpired:
            child.kill()
            child.communicate()

    def _lost(self, how: str) -> CarlError:
        self._output.seek(0)
        said = mask(self._output.read().decode(errors="replace"))[-500:].strip()
        message = f"The agent's process {how}. {said}".strip()
        return CarlError("carl.suite.crashed", message, "It may have run out of memory.")


def _settings(context: Context, choice: choosing.Choice) -> dict[str, str]:
    """The user's choice as variables, since the scratch state has no settings and no secrets."""
    model = choice.model
    if choice.provider == "local":
        source = find_model(context.cwd, str(model), context.warn_of)
        model = source.adapter or source.base
    given = {
        "PROVIDER": choice.provider,
        "CHAT_MODEL": model,
        "BASE_URL": choice.base_url,
        "CONTEXT_WINDOW": choice.window,
        "INPUT_PRICE": choice.input_price,
        "OUTPUT_PRICE": choice.output_price,
        "DEVICE": setting("device", context.cwd),
    }
    found = {f"CARL_{name}": str(value) for name, value in given.items() if value is not None}
    name = choosing.PRESETS[choice.provider].key
    if name and (key := os.environ.get(name, "").strip()):
        # An agent's child inherits no key. This goes down its pipe, and to no child of its own.
        found[name] = key
    elif name and choosing.has_key(name):
        from carl.handles.secrets.using import reveal

        found[name] = reveal(context, name, "chat")
    return found
