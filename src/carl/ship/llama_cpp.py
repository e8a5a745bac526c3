"""A real llama.cpp: finding it, quantizing with it, and replaying prompts through its server."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from carl.engine.export.types import Reference, Reloaded, Replay, Unloadable
from carl.engine.types import Tokens
from carl.runtime import children
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt

HOW_TO_GET = (
    "Install llama.cpp (`brew install llama.cpp`, or `conda install -c conda-forge llama.cpp`), "
    "and put it on PATH or name its folder with --llama-cpp or CARL_LLAMA_CPP."
)
LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 900
LISTED_TOKENS = 200


def find(program: str, cwd: Path, flag: str | None) -> str | None:
    """On PATH, unless the user has named a place, where it then has to be."""
    if not (given := flag or os.environ.get("CARL_LLAMA_CPP")):
        return shutil.which(program)
    place = cwd / Path(given).expanduser()
    folder = place.parent if place.is_file() else place
    for inside in ("", "bin", "build/bin"):
        if found := shutil.which(folder / inside / program):
            return str(found)
    raise InputError("carl.export.no_llama_cpp", f"There is no {program} in {folder}.", HOW_TO_GET)


def candidates(cwd: Path) -> list[Path]:
    """Where `find` would look with no flag. It never fails."""
    if given := os.environ.get("CARL_LLAMA_CPP"):
        return [cwd / Path(given).expanduser()]
    return [Path(it) for it in map(shutil.which, ("llama-server", "llama-quantize")) if it]


def quantize(program: str, source: Path, target: Path, precision: str) -> None:
    done = _run(program, str(source), str(target), precision.upper())
    if done.returncode:
        raise CarlError(
            "carl.export.failed",
            f"llama-quantize failed: {_complaint(done.stdout)}",
            "Upgrade llama.cpp, or use --precision q8_0, which doesn't need it.",
        )


def reload(
    program: str, file: Path, references: Sequence[Reference], stop_ids: Sequence[int]
) -> Reloaded:
    context = 1 + max(len(each.prompt) + len(each.reply) for each in references)
    with _serving(program, file, context) as server:
        replays = [_replay(server, each, stop_ids[0]) for each in references]
        prompt = references[0].prompt
        stops = [token for token in stop_ids if server.step(prompt, token)["stop_type"] == "eos"]
    version = re.search(r"version: (.*)", _run(program, "--version").stdout)
    return Reloaded(f"llama.cpp {version[1] if version else ''}".strip(), replays, frozenset(stops))


@dataclass(frozen=True)
class _Server:
    port: int
    key: str

    def ask(self, path: str, body: object = None) -> tuple[int, Any]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with closing(HTTPConnection(LOOPBACK, self.port, timeout=PATIENCE_SECONDS)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body), headers)  # type: ignore[arg-type]
            response = link.getresponse()
            # A token can be half a character.
            return response.status, json.loads(response.read().decode(errors="replace"))

    def post(self, path: str, **body: object) -> Any:
        status, answer = self.ask(path, body)
        if status != 200:
            said = excerpt(answer["error"]["message"], 300)
            raise Unloadable(f"llama.cpp refused {path}: {said}")
        return answer

    def step(self, prompt: Tokens, forced: int) -> Any:
        """One token. The probabilities are from before the bias that forces it."""
        return self.post(
            "/completion",
            prompt=prompt,
            n_predict=1,
            n_probs=LISTED_TOKENS,
            temperature=0,
            logit_bias=[[forced, 1e6]],
            cache_prompt=True,
        )

    def is_ready(self) -> bool:
        try:
            return self.ask("/health")[0] == 200
        except ConnectionError:
            return False


def _replay(server: _Server, reference: Reference, stop: int) -> Replay:
    """Each step follows the trained model's reply, so that one difference doesn't hide the rest."""
    text = server.post("/apply-template", messages=reference.messages)["prompt"]
    prompt = server.post("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]
    reply, scores = [], []
    for at, watched in enumerate(reference.scores):
        # It reports nothing for a token that is half a character, so a whole one is forced.
        answer = server.step(reference.prompt + reference.reply[:at], stop)
        top = answer["completion_probabilities"][0]["top_logprobs"]
        listed = {
            each["id"]: float(each["logprob"] if each["logprob"] is not None else "nan")
            for each in top
        }
        reply.append(top[0]["id"])
        scores.append({token: listed.get(token, min(listed.values())) for token in watched})
    return Replay(tuple(prompt), tuple(reply), scores)


@contextmanager
def _serving(program: str, file: Path, context: int) -> Iterator[_Server]:
    with socket.create_server((LOOPBACK, 0)) as spare:
        server = _Server(spare.getsockname()[1], secrets.token_hex(16))
    command = [program, "--model", str(file), "--host", LOOPBACK, "--port", str(server.port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--jinja", "--offline"]
    # Without its shortcuts, what is measured is the file.
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with TemporaryFile("w+", errors="replace") as log:
        environment = _environment() | {"LLAMA_API_KEY": server.key}
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ConnectionError
                time.sleep(0.05)
            yield server
        except (OSError, HTTPException) as error:
            log.seek(0)
            raise Unloadable(f"llama.cpp can't run it: {_complaint(log.read())}") from error
        finally:
            process.kill()
            process.wait()


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_environment(),
        errors="replace",
        check=False,
    )


def _environment() -> dict[str, str]:
    """Without secrets, or the user's own server settings, which could swap the template."""
    given = children.environment()
    return {name: value for name, value in given.items() if not name.startswith("LLAMA_")}


def _complaint(log: str) -> str:
    lines = log.strip().splitlines() or ["it gave no reason"]
    signs = re.compile("error|failed|assert", re.IGNORECASE)
    return excerpt(next(filter(signs.search, lines), lines[-1]).strip(), 300)
