"""The four hosts, each behind the same few methods, and what every adapter must hold to.

It needs no fixture, so that it also runs in NeMo Agent Toolkit's environment.
"""

import asyncio
import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import pytest

from carl.bridges.hosts.installing import install
from carl.runtime import gate, trace
from carl_core.errors import CarlError

ROOT = Path(__file__).parent.parent
NAT = "nvidia-nat-core==1.10.0"
ROWS = "question,answer\nWhat is 1 + 1?,2\nWhat is 2 + 2?,4\n"


@cache
def nat_environment():
    """In an ignored folder, since the toolkit needs an older rich and cryptography than ours."""
    folder = ROOT / ".tools" / "nat"
    wanted = NAT + (ROOT / "pyproject.toml").read_text()
    if not (stamp := folder / "made-from").exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin" / "python", "-m", "pip", "install", "-q"]
        subprocess.run([*pip, NAT, "pytest", "-e", ROOT], check=True)
        stamp.write_text(wanted)
    return folder


def with_nat(program, *words):
    home = Path.cwd().parent / "home"
    home.mkdir(exist_ok=True)
    variables = {"NAT_TELEMETRY_ENABLED": "false", "HOME": str(home), "PYTHONPATH": str(ROOT)}
    command = [nat_environment() / "bin" / program, *words]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )


class Router:
    """Has the shape of ml-intern's."""

    def __init__(self, **handlers):
        self.tools, self.calls = handlers, []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *fault):
        self.calls.append("left")

    async def call_tool(self, tool_name, arguments, session=None, tool_call_id=None):
        self.calls.append((tool_name, tool_call_id))
        return (
            await self.tools[tool_name](arguments) if tool_name in self.tools else ("Done.", True)
        )


class InRouter:
    adapter, library, action = "router", __name__, "host.call"
    given: ClassVar = {"tools": {"cat": {"read": "path"}}}
    good, bad = {"path": "rows.csv"}, {"path": ["rows.csv"]}

    def __init__(self):
        self.router = Router()
        self.host = SimpleNamespace(tool_router=self.router)
        self.malformed = SimpleNamespace(tool_router=None)

    def parts(self):
        return [self.host.tool_router, *vars(self.router)]

    def use(self, arguments):
        return asyncio.run(self.host.tool_router.call_tool("cat", arguments, tool_call_id="7"))[0]

    def theirs_is_called(self):
        self.use(self.good)
        return self.router.calls[-1] == ("cat", "7")


class InClaude:
    """Calls the hooks as the CLI does. test_hosts_claude.py runs the CLI itself."""

    adapter, library, action = "claude", "claude_agent_sdk", "host.call"
    given: ClassVar = {}
    good, bad = {"file_path": "rows.csv"}, {"file_path": ["rows.csv"]}

    def __init__(self):
        from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

        async def theirs(event, id, context):
            self.seen.append(id)
            return {}

        self.seen, self.hooks = [], {"PreToolUse": [HookMatcher(hooks=[theirs])]}
        self.host = ClaudeAgentOptions(hooks=self.hooks, env={"THEIRS": "1"})
        self.malformed = ClaudeAgentOptions(hooks={"PreToolUse": [theirs]})

    def parts(self):
        return [self.host.hooks is self.hooks, len(self.hooks["PreToolUse"]), repr(self.host)]

    async def fire(self, kind, tool="Read", arguments=None, id="7"):
        event = {"hook_event_name": kind, "tool_name": tool, "tool_input": arguments}
        event |= {"tool_use_id": id, "cwd": str(Path.cwd()), "session_id": "s"}
        hooks = [hook for each in self.host.hooks.get(kind, ()) for hook in each.hooks]
        return json.dumps([await hook(event, id, {}) for hook in hooks])

    def use(self, arguments):
        if "deny" in (said := asyncio.run(self.fire("PreToolUse", "Read", arguments))):
            return said
        return asyncio.run(self.fire("PostToolUse", "Read", arguments))

    def theirs_is_called(self):
        self.seen.clear()
        self.use(self.good)
        return self.seen == ["7"] and self.host.env["THEIRS"] == "1"


class InGraph:
    adapter, library, action = "graph", "langgraph", "data.check"
    given: ClassVar = {"can": ["data.check"]}
    good, bad = {"file": "rows.csv"}, {"file": ["rows.csv"]}

    def __init__(self):
        def shout(text: str) -> str:
            """The user's own."""
            return text.upper()

        self.host, self.malformed = [shout], ["shout"]

    def parts(self):
        return [*self.host]

    def graph(self):
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode

        made = StateGraph(MessagesState).add_node("tools", ToolNode(self.host))
        return made.add_edge(START, "tools").compile()

    @staticmethod
    def asking(tool, arguments):
        call = {"name": tool, "args": arguments, "id": "7"}
        return {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}

    def use(self, arguments, tool="carl_data_check"):
        return self.graph().invoke(self.asking(tool, arguments))["messages"][-1].content

    def theirs_is_called(self):
        return self.use({"text": "hi"}, "shout") == "HI"


class InNemo:
    adapter, library, action = "nemo", "nat", "data.check"
    given, good, bad = InGraph.given, InGraph.good, InGraph.bad

    def __init__(self):
        from nat.runtime.loader import load_config

        own = "functions: {clock: {_type: current_datetime}}\nworkflow: {_type: current_datetime}\n"
        Path("own.yml").write_text(own)
        Path("taken.yml").write_text(own.replace("clock", "carl"))
        self.host, self.malformed = load_config("own.yml"), load_config("taken.yml")

    def parts(self):
        return [*self.host.functions.items(), *self.host.function_groups.items()]

    def use(self, arguments, tool="carl__data_check"):
        from nat.builder.workflow_builder import WorkflowBuilder

        async def run():
            async with WorkflowBuilder.from_config(self.host) as builder:
                if tool == "clock":
                    return await (await builder.get_function(tool)).ainvoke(arguments)
                group = await builder.get_function_group("carl")
                return await (await group.get_accessible_functions())[tool].ainvoke(arguments)

        return asyncio.run(run())

    def theirs_is_called(self):
        return "current time" in self.use("", "clock")


HOSTS = {"router": InRouter, "claude": InClaude, "langgraph": InGraph, "nemo": InNemo}


def refused(code, host, *words, **named):
    with pytest.raises(CarlError) as caught:
        install(host, *words, **named)
    assert caught.value.code == code and caught.value.hint, (caught.value.code, caught.value)


@contextmanager
def leaving_nothing(kit):
    def state():
        threads = [it for it in threading.enumerate() if it.name == "carl-host"]
        return kit.parts(), threads, gate.call("identity.list"), os.environ.get("CARL_IDENTITY")

    before, waiting = state(), []
    register, unregister = atexit.register, atexit.unregister

    def note(function, *rest, **named):
        waiting.extend([function] * (function.__module__ == "contextlib"))
        return register(function, *rest, **named)

    def forget(function):
        waiting[:] = [each for each in waiting if each != function]
        unregister(function)

    with mock.patch.multiple(atexit, register=note, unregister=forget):
        yield
    assert (state(), waiting) == (before, [])


def a_call_is_one_step_of_its_agent(kit):
    with leaving_nothing(kit), install(kit.host, "guest", **kit.given) as installed:
        assert "carl." not in kit.use(kit.good)
        outside = dict.fromkeys(kit.good, "../private.csv")
        assert "carl.approval.required" in kit.use(outside)
        steps = trace.steps(chain=installed.session)
        assert [(it.actor, it.action, it.outcome) for it in steps] == [
            ("agent:guest", kit.action, outcome) for outcome in ("ok", "denied")
        ]
        gate.call("approval.approve", request="last")
        assert "carl.approval" not in kit.use(outside)
    assert gate.call("ledger.verify")["ok"]


def a_second_install_is_refused(kit):
    with install(kit.host, **kit.given) as first:
        with leaving_nothing(kit):
            refused("carl.host.installed", kit.host, "other", **kit.given)
        assert "carl." not in kit.use(kit.good)
    with install(kit.host, **kit.given):
        first.remove()
        assert "carl." not in kit.use(kit.good)


def input_is_validated(kit):
    with leaving_nothing(kit):
        for host in (None, "host", object(), type(kit.host), kit.malformed):
            refused("carl.host.invalid", host, **kit.given)
        for name in ("", "two words", "a/b", "x" * 65, ["name"]):
            refused("carl.usage.invalid", kit.host, name, **kit.given)
        for code, wrong in [
            ("carl.host.invalid", {"can": "data.check"}),
            ("carl.identity.invalid_scope", {"can": ["data.chek"]}),
            ("carl.host.invalid", {"tools": {"cat": {"spend": "path"}}}),
            ("carl.host.invalid", {"tools": {"two words": {}}}),
            ("carl.host.invalid", {"tools": ["cat"]}),
            ("carl.host.invalid", {"project": "missing"}),
            ("carl.host.invalid", {"project": 7}),
            ("carl.usage.invalid", {"minutes": 0}),
            ("carl.usage.invalid", {"session": "two words"}),
        ]:
            refused(code, kit.host, **kit.given | wrong)
    with install(kit.host, **kit.given) as installed:
        for arguments in (kit.bad, dict.fromkeys(kit.good, True)):
            assert "carl.usage.invalid" in kit.use(arguments)
    assert [it.outcome for it in trace.steps(chain=installed.session)] == ["schema_error"] * 2


def it_composes_and_patches_nothing(kit):
    def attributes():
        names = (kit.library, "langchain_core")
        modules = [it for name, it in [*sys.modules.items()] if name.startswith(names)]
        classes = [it for of in modules for it in vars(of).values() if type(it) is type]
        owners = [*modules, *classes, type(kit.host)]
        return {(id(of), key): it for of in owners for key, it in vars(of).items() if callable(it)}

    assert kit.theirs_is_called()
    before = attributes()
    with leaving_nothing(kit), install(kit.host, **kit.given):
        kit.use(kit.good)
        assert kit.theirs_is_called()
        after = attributes()
        assert [key for key, it in before.items() if after.get(key) is not it] == []
    assert kit.theirs_is_called()


def a_failure_leaves_nothing_behind(kit):
    adapter = import_module(f"carl.bridges.hosts.{kit.adapter}")
    governs = hasattr(adapter, "governed")
    stages = [
        f"{adapter.__name__}.is_installed",
        "carl.runtime.access.tokens.issue",
        "carl.bridges.hosts.identity.Agent",
        f"{adapter.__name__}.Passages.__init__" if governs else "carl.bridges.guests.offer",
        "carl.bridges.hosts.installing.Installed",
        "atexit.register",
    ]
    for stage in stages:
        for fault in (RuntimeError, KeyboardInterrupt):
            with leaving_nothing(kit), mock.patch(stage, side_effect=fault), pytest.raises(fault):
                install(kit.host, **kit.given)
    with leaving_nothing(kit), pytest.raises(RuntimeError), install(kit.host, **kit.given):
        raise RuntimeError


CONTRACT = {
    each.__name__: each
    for each in (
        a_call_is_one_step_of_its_agent,
        a_second_install_is_refused,
        input_is_validated,
        it_composes_and_patches_nothing,
        a_failure_leaves_nothing_behind,
    )
}


def hold(host, clause):
    Path("rows.csv").write_text(ROWS)
    Path("../private.csv").write_text(ROWS)
    CONTRACT[clause](HOSTS[host]())


if __name__ == "__main__":
    hold(*sys.argv[1:])
