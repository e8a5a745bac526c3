"""The real `carl mcp serve`, and the SDK's own client."""

import os
import shutil
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from carl.runtime import gate
from tests.conftest import COMMAND
from tests.waiting import until

STATELESS = "2026-07-28"


@pytest.fixture
def configure(project, tiny_model, scratch):
    """With the model in the project, since reading one outside it needs approval."""
    shutil.copytree(tiny_model(), scratch / "base")
    return lambda training: project(
        model={"base": "base"}, training=training, eval={"gate": "none"}
    )


def over_stdio(*flags, **options):
    words = ["mcp", "serve", *map(str, flags)]
    started = StdioServerParameters(command=COMMAND, args=words, env={**os.environ}, cwd=Path.cwd())
    return Client(started, **options)


@contextmanager
def http_server(*flags):
    """Its URL."""
    log = Path.cwd().parent / "server.log"
    words = [COMMAND, "mcp", "serve", "--http", "--port", "0", "--json", *map(str, flags)]
    with log.open("w") as err, subprocess.Popen(words, stdout=subprocess.PIPE, stderr=err) as it:
        try:
            until(lambda: "Serving" in log.read_text() or it.poll() is not None)
            yield log.read_text().split("Serving ")[1].split()[0]
        finally:
            it.terminate()
            it.communicate(timeout=60)
    assert it.returncode == 0
    assert "Traceback" not in log.read_text()


def token_for(url, name="guest", **more):
    return gate.call("identity.issue", name=name, server=url, **more)["access_token"]


@asynccontextmanager
async def over_http(url, token, headers=None, **options):
    headers = {"Authorization": f"Bearer {token}", **(headers or {})}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def value(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.structured_content
    return result.structured_content


async def error(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.structured_content
    return result.structured_content["error"]


def live_identities():
    return gate.call("identity.list")
