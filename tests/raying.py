"""A real Ray, in a network namespace that has only loopback: its dashboard probes cloud metadata
addresses, and it guesses its own address from an outside one. Commands join that namespace.

It has one node: the setting that keeps Ray from guessing also makes it refuse a second.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests import loopback, waiting
from tests.conftest import COMMAND, Finished

BIN = Path(sys.executable).parent
ADDRESS = "ray://127.0.0.1:8265"
_ASK = """
import json, pathlib, sys, urllib.request as web
method, route, token = sys.argv[1:]
bearer = {"Authorization": "Bearer " + pathlib.Path(token).read_text().strip()}
request = web.Request("http://127.0.0.1:8265" + route, headers=bearer, method=method)
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({})).open(request, timeout=60).read())
"""


# Each look starts a process.
until = partial(waiting.until, pause=0.1)


class Cluster:
    address = ADDRESS

    def __init__(self):
        # Short, since Ray keeps sockets in it.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        self.token_file = self.folder / ".ray" / "auth_token"
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._namespace = loopback.Namespace()
        self.inside = self._namespace.inside
        self._head = None

    def start(self, cpus=2, **variables):
        self._variables = variables
        self._ray("get-auth-token", "--generate").wait()
        head = ["--head", "--port=6379", "--dashboard-host=127.0.0.1", "--disable-usage-stats"]
        head += ["--block", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        head += [f"--temp-dir={self.folder / 't'}", f"--num-cpus={cpus}", "--num-gpus=0"]
        self._head = self._ray("start", *head)

        def is_up():
            assert self._head.poll() is None, (self.folder / "ray.log").read_text()
            with suppress(subprocess.CalledProcessError):
                return self.ask("/api/v0/nodes")["data"]["result"]["result"]

        until(lambda: time.sleep(1) or is_up())

    def run_job(self, *command):
        job = self._ray("job", "submit", "--address=http://127.0.0.1:8265", "--", *command)
        assert job.wait() == 0, (self.folder / "ray.log").read_text()[-3000:]

    def _ray(self, *words):
        kept = ("LANG", "OMP_NUM_THREADS", "LD_LIBRARY_PATH")
        environment = {name: os.environ[name] for name in kept if name in os.environ} | {
            "HOME": str(self.folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface"),
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with (self.folder / "ray.log").open("ab") as log:
            return subprocess.Popen(
                self.inside(BIN / "ray", *words),
                env=environment | self._variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if "--generate" in words else log,
                stderr=log,
            )

    def ask(self, route, method="GET"):
        """Ray's own HTTP API."""
        command = self.inside(sys.executable, "-IS", "-c", _ASK, method, route, self.token_file)
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def jobs(self):
        """Runs' jobs, and the errands that stop them and clean up after them."""
        return [job for job in self.ask("/api/jobs/") if job["submission_id"]]

    def kill_job(self, name):
        """As a lost machine would: every process of it, with no warning."""
        found = [each for each in self._processes() if _is_of(each, name)]
        assert found, f"{name} has no process."
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _processes(self):
        return _family(self._head) if self._head and self._head.poll() is None else []

    def spawn(self, *words, **variables):
        """`carl`, in the namespace, with the test's folder and environment."""
        return subprocess.Popen(
            self.inside(COMMAND, *words),
            env=os.environ | {"RAY_AUTH_TOKEN_PATH": str(self.token_file)} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def carl(self, *words, **variables):
        return self.finish(self.spawn(*words, **variables))

    @staticmethod
    def finish(process):
        out, err = process.communicate(timeout=900)
        return Finished(process.returncode, out, err)

    def close(self):
        if family := self._processes():
            self._head.send_signal(signal.SIGTERM)
            for process in psutil.wait_procs(family, timeout=15)[1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._head.wait()
        self._namespace.close()
        shutil.rmtree(self.folder)


def _family(process):
    return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]


def _is_of(process, name):
    with suppress(psutil.Error):
        return process.environ().get("CARL_JOB") == name and "ray::" not in process.cmdline()[0]


@contextmanager
def running(**settings):
    cluster = Cluster()
    try:
        cluster.start(**settings)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def cluster():
    with running() as made:
        yield made
