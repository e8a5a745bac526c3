"""A real host: the Claude Code in the Agent SDK, with a scripted model and only loopback."""

import asyncio
import json
import sys
from contextlib import nullcontext

import pytest

from carl.runtime import gate
from tests import loopback, provider_server
from tests.conftest import COMMAND
from tests.mcp_serving import http_server, live_identities, token_for
from tests.test_hosts_claude import scripted_model
from tests.waiting import until

pytestmark = pytest.mark.slow
CALLS = [
    ("data_check", {"file": "rows.jsonl"}),
    ("data_check", {"file": "../outside.jsonl"}),
    ("carl_presence_self", {}),
]


async def _in_the_namespace(url):
    from claude_agent_sdk import ClaudeAgentOptions, query

    script = [(f"mcp__carl__{tool}", arguments) for tool, arguments in CALLS]
    ours = {"command": COMMAND, "args": ["mcp", "serve"]}
    if url:
        headers = {"Authorization": f"Bearer {token_for(url)}"}
        ours = {"type": "http", "url": url, "headers": headers}

    with scripted_model(script) as server:
        options = ClaudeAgentOptions(
            tools=[],
            mcp_servers={"carl": ours},
            allowed_tools=["mcp__carl"],
            model=provider_server.MODEL,
            setting_sources=[],
            env={
                "ANTHROPIC_BASE_URL": server.url,
                "ANTHROPIC_API_KEY": provider_server.KEY,
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
        )
        async for _ in query(prompt="Go on.", options=options):
            pass
        last = [body for body in server.requests if body.get("tools")][-1]
    blocks = (
        b for it in last["messages"] if isinstance(it["content"], list) for b in it["content"]
    )
    told = [json.dumps(it["content"]) for it in blocks if it["type"] == "tool_result"]
    return {"told": told, "tools": [each["name"] for each in last["tools"]]}


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_claude_code_lists_and_calls_our_tools(transport, scratch):
    (scratch / ".carl").mkdir()
    gate.call("trust.acknowledge")
    for file in (scratch / "rows.jsonl", scratch.parent / "outside.jsonl"):
        file.write_text('{"prompt": "What is 6 x 7?", "answer": "42"}\n')
    seen = loopback.run_module(__name__, transport)
    assert {"mcp__carl__train", "mcp__carl__carl_presence_self"} <= {*seen["tools"]}
    checked, refused, presence = seen["told"]
    assert "rows.jsonl" in checked and "carl.approval.required" not in checked
    assert "carl approval approve" in refused
    assert "recent_denials" in presence and "data.check" in presence
    assert [each["calls"] for each in gate.call("trace.trajectories", source="mcp")] == [3]
    # Over HTTP, the token itself is left.
    until(lambda: len(live_identities()) == (transport == "http"), 20)


if __name__ == "__main__":
    with http_server() if sys.argv[1] == "http" else nullcontext() as served:
        sys.stdout.write(json.dumps(asyncio.run(_in_the_namespace(served))))
