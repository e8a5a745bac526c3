"""atroposlib's real API server on loopback, and an environment whose every group a test decides."""

import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tests.waiting import until


class Server:
    def __init__(self):
        # The ports stay ours while their servers are down, so that nothing else answers there.
        self._held = [socket.socket(), socket.socket()]
        for each in self._held:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        self._port, self.model_port = (each.getsockname()[1] for each in self._held)
        self.url, self._process = f"http://127.0.0.1:{self._port}", None
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)

    def start(self):
        command = [Path(sys.executable).with_name("run-api"), "--host", "127.0.0.1"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([*command, "--port", str(self._port)], **quiet)

        def is_up():
            assert self._process.poll() is None
            with suppress(httpx2.ConnectError):
                return self.get("info")

        until(is_up)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self):
        self.kill()
        self.http.close()
        for each in self._held:
            each.close()

    def get(self, route):
        return self.http.get(route).json()

    def wait_for_trainer(self):
        until(lambda: self.get("wandb_info")["group"])

    def send(self, *groups):
        self.wait_for_trainer()
        self.http.post("scored_data_list", json=groups).raise_for_status()

    def ask_model(self, route, **sent):
        def answer():
            with suppress(httpx2.ConnectError):
                return self.http.post(f"http://127.0.0.1:{self.model_port}{route}", **sent)

        return until(answer)

    def draw(self, prompt, size=4):
        """A group from the model that is being trained. Lower token ids score higher."""
        body = {"prompt": {"prompt_token_ids": prompt}, "n": size}
        drawn = self.ask_model("/generate", json=body).json()["logprobs"]
        replies = [[pair for (each,) in reply for pair in each.items()] for reply in drawn]
        ids = [[int(token) for token, _ in reply] for reply in replies]
        return {
            "tokens": [prompt + each for each in ids],
            "masks": [[-100] * len(prompt) + each for each in ids],
            "inference_logprobs": [[1.0] * len(prompt) + [it for _, it in r] for r in replies],
            "scores": [-each[0] / 10 for each in ids],
        }


@contextmanager
def meanwhile(work):
    """`work` runs beside the block, and its failure is the test's."""
    failures = []

    def guarded():
        try:
            work()
        except Exception as error:  # noqa: BLE001 - raised below
            failures.append(error)

    (thread := threading.Thread(target=guarded, daemon=True)).start()
    yield
    thread.join(130)
    if failures:
        raise failures[0]
    assert not thread.is_alive()
