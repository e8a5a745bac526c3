"""A real camp for a test, on loopback, with a state of its own."""

import os
import re
import subprocess
import threading
import time
from concurrent.futures import Future

import httpx2
import pytest

from carl.bridges.camp import operations
from carl.bridges.camp.store import Camp
from carl.runtime import gate
from carl.runtime.operation import Context
from tests.conftest import COMMAND


class Camping:
    """In a thread of this process, which is quick; or as the command, which can be killed."""

    def __init__(self, folder):
        self.folder, self.url, self.warnings = folder, None, []
        self.store, self.process, self._thread = Camp(folder), None, None
        self._orgs = set()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2]) if self.url else 0

    def start(self, **flags):
        """On the port that it had before, if any."""
        served = Future()

        def hear(event):
            if "url" in event.data:
                served.set_result(event.data["url"])
            elif event.kind == "warning":
                self.warnings.append(event.message)

        def serve():
            try:
                operations.serve.function(self._context, **given)
            except BaseException as error:  # noqa: BLE001 - the test raises it
                served.set_exception(error)

        given = {"port": self.port, "folder": str(self.folder), **flags}
        self._context, self._thread = Context(emit=hear), threading.Thread(target=serve)
        self._thread.start()
        self.url = served.result(60)
        return self

    def spawn(self, *flags, **variables):
        self.stop()
        log = self.folder.with_suffix(".log")
        words = [
            COMMAND,
            "camp",
            "serve",
            "--port",
            str(self.port),
            "--folder",
            self.folder,
            *flags,
        ]
        own = {"CARL_HOME": str(self.folder.with_name(f"{self.folder.name}-state")), **variables}
        with log.open("w") as output:
            self.process = subprocess.Popen(words, stderr=output, env=os.environ | own)
        while not (found := re.search(r"Serving (\S+)\n", log.read_text())):
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.02)
        self.url = found[1]
        return self

    def stop(self, kill=False):
        if self._thread:
            self._context.stop_requested = True
            self._thread.join()
        if self.process:
            (self.process.kill if kill else self.process.terminate)()
            self.process.wait()
        self.process = self._thread = None

    def admin(self, verb, /, **arguments):
        return gate.call(f"camp.admin.{verb}", folder=str(self.folder), **arguments)

    def member(self, name="ada", org="acme", tier="PAID", credits=0, role=None):
        """Their token. The org is made if it is new."""
        if org not in self._orgs:
            self._orgs.add(org)
            self.admin("org", name=org, tier=tier)
        if credits:
            self.admin("credits", org=org, amount=credits)
        return self.admin("member", org=org, name=name, role=role)["token"]

    def login(self, name="ada", **how):
        return gate.call("camp.login", url=self.url, token=self.member(name, **how))

    def http(self, token=None):
        """A bare client, for a member's token or for nobody."""
        client = httpx2.Client(base_url=self.url, trust_env=False, verify=False)
        if token:
            with self.http() as first:
                given = first.post("/api/auth/token", headers={"Authorization": f"Bearer {token}"})
            client.headers["Authorization"] = f"Bearer {given.json()['access_token']}"
        return client


@pytest.fixture
def camp(tmp_path):
    yield (camping := Camping(tmp_path / "camp").start())
    camping.stop()
