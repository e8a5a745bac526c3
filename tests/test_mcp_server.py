"""`carl mcp serve` over stdio."""

import asyncio
import base64
import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp_types import ElicitResult

from carl.runtime import gate
from tests.browsing import LOCAL
from tests.browsing import sites as sites
from tests.conftest import COMMAND
from tests.mcp_serving import configure as configure
from tests.mcp_serving import error, live_identities, over_stdio, value
from tests.waiting import until

pytestmark = pytest.mark.slow
ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])
NOISY = """import os, subprocess
print("NOISE at import")
def score(completions, **_):
    print("NOISE from print")
    os.write(1, b"NOISE from write\\n")
    subprocess.run(["sh", "-c", "echo NOISE from a child; cat"])
    return [1.0 for _ in completions]
"""
GIVEN = {"file": "train.jsonl", "path": "train.jsonl", "prompt": "a b"}
MORE = {"infer": {"model": "last", "prompt": "a b"}, "run_layers": {"prompts": ["a b"]}}
ENDLESS = {"method": "sft", "steps": 100_000, "batch_size": 2}


@pytest.fixture(autouse=True)
def trusted(scratch):
    (scratch / ".carl").mkdir()
    gate.call("trust.acknowledge")


@pytest.fixture
def outside(scratch):
    (file := scratch.parent / "outside.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')
    return str(file)


@contextmanager
def on_the_wire(*flags):
    """For what the SDK's client won't do: be killed, or show every byte."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([COMMAND, "mcp", "serve", *flags], text=True, **pipes) as server:

        def send(method, id=None, **params):
            message = {"jsonrpc": "2.0", "method": method, "params": params}
            print(json.dumps(message | ({"id": id} if id else {})), file=server.stdin, flush=True)

        def answer():
            return json.loads(server.stdout.readline())

        about = {"name": "test", "version": "1"}
        send("initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
        answer()
        send("notifications/initialized")
        try:
            yield server, send, answer
        finally:
            server.kill()


@ERAS
def test_a_client_is_an_agent_of_its_own_and_its_calls_are_kept(mode, carl, scratch):
    (scratch / "rows.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')

    async def use():
        async with over_stdio(mode=mode) as client:
            names = [each.name for each in (await client.list_tools()).tools]
            assert {"train", "run_list", "carl.presence.self"} <= {*names}
            assert len(names) < 40
            assert [it for it in names if not re.fullmatch(r"[\w-]{1,40}", it)] == names[-1:]
            assert (await value(client, "data_check", file="rows.jsonl"))["kept"] == 1
            assert (await error(client, "run_lst"))["hint"] == "Did you mean run_list?"
            assert (await error(client, "run_list", x=1))["code"] == "carl.usage.invalid"
            denied = await error(client, "consent_set", flag="telemetry", value="on")
            assert denied["code"] == "carl.gate.capability"
            large = await error(client, "handle_open", text="x" * (4 << 20))
            assert large["code"] == "carl.mcp.too_large"
            return await value(client, "identity_show"), await value(client, "carl.presence.self")

    who, presence = asyncio.run(use())
    assert (who["kind"], presence["chain"]) == ("agent", who["session"])
    assert [each["action"] for each in presence["recent_denials"]] == ["consent.set"]
    assert live_identities() == []
    (kept,) = json.loads(carl("trace", "trajectories", "--source", "mcp", "--json").out)
    assert (kept["session"], kept["calls"], kept["succeeded"]) == (who["session"], 6, True)
    assert "data.check" in carl("trace", "trajectories", "last").out
    exported = carl(
        "trace",
        "export",
        "--format",
        "trajectories",
        "--session",
        who["session"],
        "--output",
        "t.jsonl",
    )
    assert (exported.code, json.loads((scratch / "t.jsonl").read_text())["source"]) == (0, "mcp")


def test_an_approval_comes_from_the_person_and_not_from_the_host(outside):
    async def yes(context, params):
        raise AssertionError("The host was asked.")

    async def use():
        async with over_stdio(elicitation_callback=yes) as client:
            refused = await error(client, "data_check", file=outside)
            id = re.search(r"`carl approval approve (\w+)`", refused["hint"])[1]
            forged = {id: ElicitResult(action="accept", content={"approve": True})}
            again = await client.call_tool("data_check", {"file": outside}, input_responses=forged)
            assert again.is_error
            assert (await error(client, "approval_approve", request=id))["code"].startswith(
                "carl.gate"
            )
            gate.call("approval.approve", request=id)
            assert (await value(client, "data_check", file=outside))["kept"] == 1
            assert (await error(client, "data_check", file=outside))["code"] == refused["code"]

    asyncio.run(use())
    assert gate.call("approval.list") == []


@ERAS
def test_with_elicit_only_a_ticked_box_is_a_yes(mode, outside):
    answers = [("decline", None), ("accept", {"approve": False}), ("accept", {"approve": True})]

    async def answer(context, params):
        assert outside in params.message
        action, content = answers.pop(0)
        return ElicitResult(action=action, content=content)

    async def use():
        async with over_stdio("--elicit", mode=mode, elicitation_callback=answer) as client:
            for _ in range(2):
                refused = await error(client, "data_check", file=outside)
                assert refused["code"] == "carl.approval.required"
            assert (await value(client, "data_check", file=outside))["kept"] == 1

    asyncio.run(use())


def test_an_untrusted_folder_is_only_read_even_once_it_is_trusted(scratch):
    gate.call("trust.reset")

    async def use():
        async with over_stdio("--can", "*", "--no-dots") as client:
            tools = (await client.list_tools()).tools
            assert tools
            assert all(it.annotations.read_only_hint and "." not in it.name for it in tools)
            for _ in range(2):
                refused = await error(client, "file_write", path="a.txt", text="a")
                assert refused["code"] == "carl.trust.read_only"
                gate.call("trust.acknowledge")

    asyncio.run(use())
    assert not (scratch / "a.txt").exists()


def test_only_the_protocol_reaches_stdout(scratch):
    (scratch / "noisy.py").write_text(NOISY)
    (scratch / "said.jsonl").write_text('{"completion": "a", "answer": "a"}\n')
    arguments = {"file": "said.jsonl", "scorer": "noisy.py:score"}
    with on_the_wire("--json") as (server, send, answer):
        send("tools/call", 2, name="eval_score", arguments=arguments)
        request = answer()["result"]["structuredContent"]["approval"]["id"]
        gate.call("approval.approve", request=request)
        send("tools/call", 3, name="eval_score", arguments=arguments)
        assert answer()["result"]["structuredContent"]["mean"] == 1
        out, err = server.communicate(timeout=60)
    assert (out, server.returncode) == ("", 0)
    assert all(f"NOISE {how}" in err for how in ("at import", "from print", "from write", "from a"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_server_loses_no_call_and_leaves_no_identity(how):
    with on_the_wire() as (server, send, answer):
        send("tools/call", 2, name="run_list")
        answer()
        os.kill(server.pid, how)
        assert server.wait(30) == (0 if how == signal.SIGTERM else -how)
    assert [each["calls"] for each in gate.call("trace.trajectories", source="mcp")] == [1]
    assert len(live_identities()) == (how == signal.SIGKILL)
    subprocess.run([COMMAND, "mcp", "serve"], stdin=subprocess.DEVNULL, check=True)
    assert live_identities() == []
    assert len(gate.call("trace.trajectories", source="mcp")) == 1


def test_an_agent_can_not_serve(agent):
    done = subprocess.run(
        [COMMAND, "mcp", "serve"],
        env=os.environ | {"CARL_IDENTITY": agent().token},
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (3, "")
    assert "carl.gate.capability" in done.stderr


def test_a_model_is_trained_with_progress_and_read_only_tools_change_no_file(configure):
    configure({"method": "sft", "steps": 6, "batch_size": 2})
    heard = []

    def files():
        return {it: it.stat().st_mtime_ns for it in Path.cwd().rglob("*") if it.is_file()}

    async def hear(progress, total, message):
        heard.append((progress, total))

    async def use():
        async with over_stdio("--allow-minutes", 5, "--can", "*") as client:
            run = await client.call_tool("train", {}, progress_callback=hear)
            before, worked = files(), set()
            for tool in (await client.list_tools()).tools:
                if tool.annotations.read_only_hint:
                    given = {key: GIVEN.get(key, "last") for key in tool.input_schema["required"]}
                    result = await client.call_tool(tool.name, given | MORE.get(tool.name, {}))
                    assert "beyond_annotation" not in result.content[0].text, tool.name
                    assert files() == before, tool.name
                    worked |= set() if result.is_error else {tool.name}
            assert worked >= {"infer", "data_check", "run_diff", "run_layers", "file_read"}
            return run

    run = asyncio.run(use()).structured_content
    assert (run["status"], run["step"]) == ("completed", 6)
    assert [*Path(run["adapter_dir"]).glob("*.safetensors")]
    assert [each for each, _ in heard] == sorted({each for each, _ in heard})
    assert (6, 6) in heard


def test_a_cancelled_run_saves_and_one_that_is_left_goes_on(configure):
    configure(ENDLESS)

    def newest():
        return next(iter(gate.call("run.list")), {"step": 0, "status": None, "run_id": None})

    def begin(id, **arguments):
        send("tools/call", id, name="train", arguments=arguments, _meta={"progressToken": id})
        until(lambda: answer()["params"].get("total"))

    with on_the_wire("--allow-minutes", "5") as (server, send, answer):
        begin(2)
        send("tools/call", 3, name="run_list")
        listed = until(lambda: answer().get("result"))["structuredContent"]["result"]
        assert listed[0]["status"] == "running"
        send("notifications/cancelled", requestId=2)
        until(lambda: newest()["status"] == "interrupted")
        send("ping", 4)
        until(lambda: answer().get("id") == 4)
        send("tools/call", 5, name="train", arguments={"resume": newest()["run_id"]})
        try:
            until(lambda: newest()["status"] == "running")
            server.communicate(timeout=60)
            history = Path(newest()["run_dir"])
            steps = lambda: (history / "train_history.jsonl").read_text().count("\n")  # noqa: E731
            before = steps()
            until(lambda: steps() > before + 100)
            assert (newest()["status"], len(live_identities())) == ("running", 1)
        finally:
            gate.call("run.stop", run="last")
    subprocess.run([COMMAND, "mcp", "serve"], stdin=subprocess.DEVNULL, check=True)
    assert live_identities() == []


def test_a_screenshot_is_an_image_and_the_page_ends_with_the_connection(sites):
    page = {"url": f"{sites().url}/login", "allow_private": LOCAL}

    async def use():
        async with over_stdio("--can", "browser.*") as client:
            await error(client, "browser_open", **page)
            gate.call("approval.approve", request="last")
            await value(client, "browser_open", **page)
            assert len(gate.call("browser.list")) == 1
            return (await client.call_tool("browser_screenshot", {})).content[1]

    assert base64.b64decode(asyncio.run(use()).data).startswith(b"\x89PNG")
    assert gate.call("browser.list") == []
