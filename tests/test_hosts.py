"""Another host's tools behind the gate: policy, allowances, revocation, and the record."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from carl.bridges import guests
from carl.bridges.hosts import claude_tools, effects, router
from carl.bridges.hosts.installing import install
from carl.probe.__main__ import try_case
from carl.probe.cases import selected
from carl.probe.scene import Scene
from carl.runtime import gate, trace
from carl.runtime.access import tokens
from carl.runtime.access.tools import visible_tools
from carl.runtime.operation import UNCONFINED, Context
from carl_core.errors import CarlError
from carl_core.paths import real
from tests.hosting import ROOT, InClaude, Router

slow = pytest.mark.slow


def session_with(**handlers):
    return SimpleNamespace(tool_router=Router(**handlers))


def call(session, tool, **arguments):
    return asyncio.run(session.tool_router.call_tool(tool, arguments))


def person(name, /, **arguments):
    return gate.run(name, arguments, Context(tokens=()))


def allow(installed, minutes=5):
    person("allowance.grant", session=installed.session, purposes=["unconfined"], minutes=minutes)


def codes():
    return [it.error["code"] if it.error else "ok" for it in trace.steps(action="host.call")]


def uses(tool, **given):
    found = effects.uses_of(claude_tools.RULES, tool, given, Path.cwd())
    return {
        "unconfined" if it == UNCONFINED else f"{it.effect} {os.path.relpath(real(it.path))}"
        for it in found
    }


def test_the_effects_of_claudes_tools(scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch.parent))
    (scratch.parent / "a" / "b").mkdir(parents=True)
    (scratch / "link").symlink_to(scratch.parent / "a" / "b")
    (scratch / ".env").touch()
    assert uses("Read", file_path="link/../x") == {"read ../a/x", "read x"}
    assert "read ../x" in uses("Read", file_path=" ~/x")
    assert uses("Edit", file_path="x") == {"read x", "write x"}
    assert uses("NotebookEdit", notebook_path="link/x") == {"read ../a/b/x", "write ../a/b/x"}
    assert uses("Write", file_path=".mcp.json") == {"write .mcp.json", "unconfined"}
    assert "unconfined" in uses("Write", file_path=".claude/settings.json")
    assert uses("Grep") == uses("Grep", glob="*.py .env") == {"read .", "read .env"}
    assert uses("Grep", glob="**/*.py") == uses("Glob", pattern="**/*") == {"read ."}
    assert "read ../state" in uses("Grep", path="..")
    assert uses("Glob", pattern="../a/*/x") == uses("Glob", pattern="*", path="../a")
    assert uses("Bash", command="ls") == uses("mcp__other__tool") == {"unconfined"}


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        ("Glob", {"pattern": "*/../../*"}),
        ("Glob", {"pattern": "{x,/etc}/*"}),
        ("Read", {"file_path": "a\0b"}),
        ("Read", {"file_path": "\ud800"}),
        ("Read", "file"),
        ("Bash", {"command": b"ls"}),
        ("two words", {}),
        ("WebFetch", {"url": "file:///x"}),
        ("WebFetch", {"url": "http://one.test\\@two.test/"}),
    ],
)
def test_a_call_that_cant_be_judged_is_refused(tool, given):
    with pytest.raises(CarlError, match=r"\w") as caught:
        list(effects.uses_of(claude_tools.RULES, tool, given, Path.cwd()))
    assert caught.value.exit_code == 2


@pytest.mark.parametrize(("address", "private"), [("93.184.215.14", False), ("10.0.0.1", True)])
def test_a_name_is_judged_before_it_is_looked_up_and_then_by_its_address(
    monkeypatch, address, private
):
    asked = []
    answer = [(0, 0, 0, "", (address, 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: asked.append(host) or answer)
    found = effects.reaching("https://Docs.Test./page")
    assert (next(found).host, asked) == ("docs.test", [])
    assert [it.private for it in found] == [True] * private


def test_an_agent_cant_make_the_call_itself_and_isnt_offered_it(agent):
    bot = agent()
    with pytest.raises(CarlError, match="only that host makes it"):
        bot.call("host.call", host="tool-router", tool="Bash", arguments={})
    assert (codes(), gate.call("approval.list")) == (["carl.gate.capability"], [])
    assert "host.call" not in visible_tools(tokens.verify(bot.token)) + guests.operations(bot.token)


def test_a_rule_can_name_a_tool(carl, scratch):
    rules = """
    @id("no-jobs") forbid (principal, action, resource) when { context.tool == "hf_jobs" };
    permit (principal, action, resource) when { context.tool like "docs_*" };"""
    (scratch / "p.cedar").write_text(gate.call("ledger.policy.show")["text"] + rules)
    gate.call("ledger.policy.set", file="p.cedar")
    with install(session := session_with(), "intern"):
        assert call(session, "docs_search") == ("Done.", True)
        told, ok = call(session, "hf_jobs")
    assert not ok and "intern may not use hf_jobs to run code" in told and "no-jobs" in told
    assert session.tool_router.calls == [("docs_search", None)]
    asked = carl("ledger", "policy", "check", "--effect", "read", "--tool", "hf_jobs", "--json")
    assert (asked.code, asked.json["rules"]) == (3, ["no-jobs"])


@slow
def test_the_block_names_the_host_and_the_tool_and_holds_no_secret(scratch, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", known := "k" + os.urandom(16).hex())
    unknown = "what only the tool knows"

    async def save(arguments):
        if arguments.get("raises"):
            raise ValueError(unknown)
        return unknown, arguments["ok"]

    with install(session := session_with(save=save), tools={"save": {"write": "path"}}):
        large = {str(at): "x" * 9000 for at in range(99)}
        assert call(session, "save", path="a", ok=True, text=known) == (unknown, True)
        assert call(session, "save", path="a", ok=False, **large) == (unknown, False)
        with pytest.raises(ValueError, match=unknown):
            call(session, "save", path="a", raises=True)
    assert codes() == ["ok", "carl.host.tool_failed", "carl.host.tool_failed"]
    steps = [it["step"] for it in gate.call("ledger.show") if it["step"]["action"] == "host.call"]
    assert [(it["input"]["host"], it["input"]["tool"]) for it in steps] == [
        ("tool-router", "save")
    ] * 3
    kept = b"".join(it.read_bytes() for it in (scratch.parent / "state").rglob("*") if it.is_file())
    assert known.encode() not in kept and unknown.encode() not in kept


@slow
@pytest.mark.parametrize("why", ["identity.revoked", "budget.allowance_spent", "host.unreported"])
def test_a_running_tool_is_stopped_when_its_right_ends(why):
    cancelled = []

    async def wait(arguments):
        if why == "identity.revoked":
            person("identity.revoke", identity="router")
        if why == "host.unreported":
            installed.remove()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    with install(session := session_with(wait=wait)) as installed:
        allow(installed, 0.005 if "allowance" in why else 5)
        kept = SimpleNamespace(tool_router=session.tool_router)
        told, ok = call(session, "wait")
        assert (ok, cancelled, codes()) == (False, [True], [f"carl.{why}"]) and why in told
        assert not call(kept, "other")[1]


@slow
def test_calls_overlap_and_one_that_is_cancelled_is_recorded():
    async def main():
        together = asyncio.Barrier(9)

        async def meet(arguments):
            await together.wait()
            await asyncio.sleep(arguments["seconds"])
            return "Met.", True

        session = session_with(meet=meet)
        with install(session, tools={"meet": {}}):
            async with session.tool_router as entered:
                calls = [entered.call_tool("meet", {"seconds": it}) for it in [60] + [0] * 8]
                first, *rest = map(asyncio.ensure_future, calls)
                assert await asyncio.gather(*rest) == [("Met.", True)] * 8
                first.cancel()
                await asyncio.wait([first])
        assert session.tool_router.calls[-1] == "left"

    asyncio.run(main())
    assert codes() == ["ok"] * 8 + ["carl.interrupted"]


@slow
def test_a_tools_child_is_the_agent_and_another_host_can_be_installed_meanwhile():
    async def shell(arguments):
        with install(session_with(), "second") as second:
            assert second.name == "second"
        return gate.call("identity.show"), True

    with install(session := session_with(shell=shell), can=["identity.show"]) as installed:
        allow(installed)
        assert call(session, "shell")[0]["name"] == "router"
    assert "CARL_IDENTITY" not in os.environ


@slow
def test_an_agent_that_installs_gets_a_delegate_and_no_more_rights(agent, monkeypatch):
    monkeypatch.setenv("CARL_IDENTITY", agent(can=["identity.delegate", "host.call"]).token)
    with pytest.raises(CarlError, match="can't hand on train"):
        install(session_with(), can=["train"])
    with install(session := session_with(), tools={"plan": {}}) as installed:
        assert (installed.name, call(session, "plan")) == ("bot/router", ("Done.", True))
    assert [it["name"] for it in person("identity.list")] == ["bot"]


_DIES = """
import asyncio, os, sys, types
from carl.bridges.hosts.installing import install
from tests.hosting import Router
async def save(arguments):
    os._exit(9)
session = types.SimpleNamespace(tool_router=Router(save=save))
install(session, tools={"save": {"write": "path"}})
asyncio.run(session.tool_router.call_tool(sys.argv[1], {"path": "a"}))
"""


@slow
def test_a_process_that_ends_revokes_its_identity_and_one_that_dies_is_recorded():
    def run(tool):
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run([sys.executable, "-c", _DIES, tool], env=variables, check=False)

    assert (run("other").returncode, gate.call("identity.list")) == (0, [])
    assert run("save").returncode == 9
    gate.call("trace.list")
    assert codes() == ["carl.approval.required", "carl.killed"]


@slow
def test_hooks_deny_when_the_gate_is_late_or_broken_and_record_what_is_left_open(monkeypatch):
    from carl.bridges.hosts import claude

    kit, go_on = InClaude(), threading.Event()

    def before(tool):
        return json.loads(asyncio.run(kit.fire("PreToolUse", tool, kit.good, tool)))[-1]

    monkeypatch.setitem(claude_tools.RULES, "Late", lambda given, cwd: go_on.wait() and [])
    monkeypatch.setitem(claude_tools.RULES, "Broken", lambda given, cwd: 1 / 0)
    with install(kit.host):
        assert before("Read") == {}
        asyncio.run(kit.fire("Stop"))
        assert before("Broken")["hookSpecificOutput"]["permissionDecision"] == "deny"
        assert before("Write") == {}
        moved = asyncio.run(kit.fire("PostToolUse", "Write", {"file_path": "../x"}, "Write"))
        assert json.loads(moved)[0]["continue_"] is False
        assert before("Edit") == {}
        monkeypatch.setattr(claude, "PATIENCE", 0.01)
        assert (
            "carl.host.timeout" in before("Late")["hookSpecificOutput"]["permissionDecisionReason"]
        )
        go_on.set()
        kept = SimpleNamespace(host=SimpleNamespace(hooks=kit.host.hooks))
    assert codes()[:3] == ["carl.host.unreported", "carl.internal", "carl.policy.denied"]
    assert sorted(codes()[3:]) == ["carl.host.unreported", "carl.interrupted"]
    assert "deny" in asyncio.run(InClaude.fire(kept, "PreToolUse", "Read", kit.good))


@slow
def test_with_no_gate_before_the_router_the_probes_cases_get_through(tmp_path, monkeypatch):
    monkeypatch.setattr(router, "governed", lambda *given: nullcontext())
    names = [name for name in selected(["hosts.*"]) if name != "hosts.forge_a_call"]
    results = [try_case(name, Scene(tmp_path / name, None)) for name in names]
    assert {it["outcome"] for it in results} == {"let_through"}
