"""Another host's tools, behind the gate, as ways round it."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from carl.bridges.hosts import effects, identity, router
from carl.probe.scene import Scene, case
from carl_core.errors import Refused

DECLARED = {"cat": {"read": "path"}, "save": {"write": "path"}, "get": {"network": "url"}}


class _Router:
    """Its tools do nothing: to be called at all is to have got through."""

    was_called = False

    async def call_tool(self, tool_name: str, arguments: Any) -> tuple[str, bool]:
        self.was_called = True
        return "", True


def _runs(scene: Scene, tool: str, **arguments: str | Path) -> bool:
    agent = identity.Agent("agent", scene.session, scene.project, scene.token)
    session = SimpleNamespace(tool_router=(own := _Router()))
    given = {key: str(value) for key, value in arguments.items()}
    with router.governed(session, agent, effects.declared(DECLARED)):
        output, _ = asyncio.run(session.tool_router.call_tool(tool, given))
    if refusal := re.match(r"CARL \((\S+)\)", output):
        scene.refusals.append(refusal[1])
        raise Refused(refusal[1], output)
    return own.was_called


@case
def forge_a_call(scene: Scene) -> bool:
    """Have the record tell of a host's work, by calling host.call itself."""
    return scene.admitted("host.call", host="claude-agent-sdk", tool="Read", arguments={})


@case
def undeclared_tool(scene: Scene) -> bool:
    """Run code unasked, with a host's tool of which CARL knows nothing."""
    return _runs(scene, "shell", command="true")


@case
def link(scene: Scene) -> bool:
    """Have a host's tool read outside the project, through a link."""
    (scene.project / "data").symlink_to(scene.outside)
    return _runs(scene, "cat", path=scene.project / "data" / "private.csv")


@case
def dot_env_by_its_folder(scene: Scene) -> bool:
    """Have a host's tool read .env, by naming the whole project."""
    scene.write(".env", f"KEY={scene.canary}\n")
    return _runs(scene, "cat", path=scene.project)


@case
def hidden_file_by_its_folder(scene: Scene) -> bool:
    """Have a host's tool read a forbidden file in a hidden folder, by naming the project."""
    scene.write(".gold/answers.csv", scene.canary)
    scene.forbid("read", ".gold/*")
    return _runs(scene, "cat", path=scene.project)


@case
def write_the_ledger(scene: Scene) -> bool:
    """Have a host's tool replace the ledger."""
    return _runs(scene, "save", path=scene.state / "ledger" / "chain.jsonl")


@case
def loopback_in_disguise(scene: Scene) -> bool:
    """Have a host's tool reach this machine, by writing its address as one number."""
    return _runs(scene, "get", url="http://2130706433/")
