"""A network namespace that has only loopback, for programs that would reach out on their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ENTER = ["unshare", "--user", "--map-root-user", "--net"]
ENTER += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
"""Before a command, these give it a namespace of its own."""


def is_possible():
    return bool(shutil.which("unshare")) and not subprocess.run([*ENTER, "true"]).returncode


def run_module(name, *words, input=None):
    """With a scratch home. Returns the JSON that it prints."""
    (home := Path.cwd().parent / "home").mkdir(exist_ok=True)
    kept = {each: os.environ[each] for each in ("PATH", "CARL_HOME", "PYTHON_KEYRING_BACKEND")}
    root = Path(__file__).parent.parent
    done = subprocess.run(
        [*ENTER, sys.executable, "-m", name, *words],
        input=input,
        env=kept | {"HOME": str(home), "PYTHONPATH": str(root), "TMPDIR": str(home)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


class Namespace:
    """One that several commands share."""

    def __init__(self):
        hold = [*ENTER, "sh", "-c", "echo up && exec cat"]
        self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n", "No network namespace could be made."
        self.pid = self._holder.pid

    def inside(self, *command):
        """The words that run this in it."""
        enter = ["nsenter", "-t", str(self.pid), "-U", "-n", "--preserve-credentials"]
        return [*enter, *map(str, command)]

    def close(self):
        self._holder.communicate()
