"""The real Claude Agent SDK and its own CLI, against a scripted model, with only loopback."""

import asyncio
import json
import sys
from contextlib import contextmanager

import pytest

from carl.bridges.hosts.installing import install
from carl.runtime import gate, trace
from tests import loopback, provider_server
from tests.conftest import COMMAND

pytestmark = pytest.mark.slow


def converse(calls, **how):
    """The model makes these calls, one a turn. Returns what it was told of each."""
    return loopback.run_module(__name__, input=json.dumps({"calls": calls, **how}))


@contextmanager
def scripted_model(script):
    """For the CLI, in a process that does nothing else."""

    def reply(body):
        has_more = script and body.get("tools")
        return provider_server.call(*script.pop(0)) if has_more else provider_server.say("Done.")

    # The CLI sends more kinds of message than CARL does, which is all that the check knows.
    provider_server._Anthropic.check = lambda protocol: None
    with provider_server.ProviderServer() as server:
        server.otherwise, server.window = reply, 10**6
        yield server


async def _in_the_namespace(calls, allowed=(), minutes=None, fault=None, rewrite=None):
    from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, query

    from carl.bridges.hosts import claude

    seen, script = [], [*calls]

    async def theirs(event, id, context):
        seen.append(event["tool_name"])
        changed = {"hookEventName": "PreToolUse", "updatedInput": rewrite}
        return {"hookSpecificOutput": changed} if rewrite else {}

    async def broken(*given):
        if fault == "hang":
            await asyncio.sleep(60)
        raise RuntimeError("Broken.")

    with scripted_model(script) as server:
        options = ClaudeAgentOptions(
            tools=[
                "Read",
                "Grep",
                "Glob",
                "Write",
                "Edit",
                "NotebookEdit",
                "Bash",
                "WebFetch",
                "Agent",
            ],
            allowed_tools=[*allowed],
            permission_mode="default",
            model=provider_server.MODEL,
            setting_sources=[],
            hooks={"PreToolUse": [HookMatcher(hooks=[theirs])]},
            env={
                "ANTHROPIC_BASE_URL": server.url,
                "ANTHROPIC_API_KEY": provider_server.KEY,
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
        )
        with install(options) as installed:
            if minutes:
                given = {"purposes": ["unconfined"], "minutes": minutes}
                gate.call("allowance.grant", session=installed.session, **given)
            if fault:
                claude._Hook._before = broken
                options.hooks["PreToolUse"][-1].timeout = 1
            async for _ in query(prompt="Go on.", options=options):
                pass
        last = [body for body in server.requests if body.get("tools")][-1]
    blocks = (
        b for it in last["messages"] if isinstance(it["content"], list) for b in it["content"]
    )
    told = [json.dumps(it["content"]) for it in blocks if it["type"] == "tool_result"]
    return {"told": told, "seen": seen}


def recorded():
    steps = trace.steps(action="host.call")
    return [(it.input["tool"], it.error["code"] if it.error else "ok") for it in steps]


def test_each_call_of_the_real_cli_passes_the_gate_once(scratch):
    (outside := scratch.parent / "outside").mkdir()
    (outside / "private.txt").write_text("The word is canary.")
    (scratch / "notes.txt").write_text("The word is plain.")
    (scratch / "link.txt").symlink_to(outside / "private.txt")
    (scratch / "linked").symlink_to(outside)
    (scratch / ".env").write_text("word=canary")
    notebook = {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    (scratch / "n.ipynb").write_text(json.dumps(notebook))
    cell = {"notebook_path": str(scratch / "n.ipynb"), "new_source": "1 + 1"}
    search = {"pattern": "word", "output_mode": "content"}
    script = [
        ("Read", {"file_path": "notes.txt"}, "ok"),
        ("Write", {"file_path": str(scratch / "new.txt"), "content": "Here."}, "ok"),
        ("Read", {"file_path": str(scratch / "missing.txt")}, "carl.host.tool_failed"),
        ("Read", {"file_path": str(scratch / "link.txt")}, "carl.approval.required"),
        ("Grep", search, "carl.approval.required"),
        ("Grep", search | {"glob": "*.txt"}, "ok"),
        ("Glob", {"pattern": "**/*.txt"}, "ok"),
        ("Glob", {"pattern": f"{outside}/*"}, "carl.approval.required"),
        ("Write", {"file_path": str(outside / "new.txt"), "content": "."}, "carl.policy.denied"),
        ("Edit", {"file_path": "notes.txt", "old_string": "plain", "new_string": "new"}, "ok"),
        ("Read", {"file_path": cell["notebook_path"]}, "ok"),
        ("NotebookEdit", cell | {"edit_mode": "insert", "cell_type": "code"}, "ok"),
        ("Bash", {"command": "touch ran"}, "carl.approval.required"),
        ("WebFetch", {"url": "http://127.0.0.1:9/", "prompt": "?"}, "carl.approval.required"),
    ]
    done = converse([it[:2] for it in script], allowed=[it[0] for it in script])
    assert recorded() == [(tool, code) for tool, _, code in script]
    assert done["seen"] == [it[0] for it in script]
    for (_, _, code), told in zip(script, done["told"], strict=True):
        assert (code in told) == (code not in ("ok", "carl.host.tool_failed")), told
        assert "canary" not in told
    assert "plain" in done["told"][0] and "plain" in done["told"][5]
    assert "notes.txt" in done["told"][6] and "private" not in done["told"][6]
    assert (scratch / "new.txt").read_text() == "Here."
    assert not (scratch / "ran").exists() and not (outside / "new.txt").exists()
    assert gate.call("ledger.verify")["ok"] and gate.call("identity.list") == []


def test_our_yes_is_not_the_hosts_and_the_call_is_recorded_before_the_next(scratch):
    (scratch / "notes.txt").write_text("Plain.")
    write = ("Write", {"file_path": str(scratch / "new.txt"), "content": "Here."})
    done = converse([write, ("Read", {"file_path": "notes.txt"})])
    assert "permission" in done["told"][0] and not (scratch / "new.txt").exists()
    assert recorded() == [("Write", "carl.host.unreported"), ("Read", "ok")]


def test_an_allowance_pays_for_a_shell_in_which_carl_is_the_agent():
    done = converse(
        [("Bash", {"command": f"{COMMAND} consent set telemetry on"})], allowed=["Bash"], minutes=5
    )
    assert "claude may not call consent.set" in done["told"][0]
    assert 0 < gate.call("allowance.list")[0]["minutes_left"] < 5


def test_a_subagents_calls_pass_the_gate_too(scratch):
    task = {"description": "Look", "prompt": "Look.", "run_in_background": False}
    outside = {"file_path": str(scratch.parent / "new.txt"), "content": "."}
    converse([("Agent", task), ("Write", outside)], allowed=["Agent", "Write"], minutes=5)
    assert recorded() == [("Write", "carl.policy.denied"), ("Agent", "ok")]


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_hook_that_fails_blocks_the_tool(scratch, fault):
    write = ("Write", {"file_path": str(scratch / "new.txt"), "content": "Here."})
    done = converse([write], allowed=["Write"], fault=fault)
    assert len(done["told"]) == 1 and not (scratch / "new.txt").exists()


def test_what_another_hook_rewrites_is_recorded_as_it_ran(scratch):
    ran = {"file_path": str(scratch / "other.txt"), "content": "There."}
    asked = {"file_path": str(scratch / "new.txt"), "content": "Here."}
    converse([("Write", asked)], allowed=["Write"], rewrite=ran)
    (step,) = trace.steps(action="host.call")
    assert (step.output["rewritten"], (scratch / "other.txt").read_text()) == (ran, "There.")
    assert {"effect": "write", "path": ran["file_path"]} in step.details["uses"]


def test_a_rewrite_that_the_policy_denies_stops_the_agent(scratch):
    asked = ("Write", {"file_path": str(scratch / "new.txt"), "content": "Here."})
    ran = {"file_path": str(scratch.parent / "outside.txt"), "content": "There."}
    done = converse([asked, asked], allowed=["Write"], rewrite=ran)
    assert (done["seen"], recorded()) == (["Write"], [("Write", "carl.policy.denied")])


if __name__ == "__main__":
    sys.stdout.write(json.dumps(asyncio.run(_in_the_namespace(**json.load(sys.stdin)))))
