"""`install`: the one way to join CARL to another agent's host, and to part them again."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from carl.bridges.hosts import effects, identity
from carl.bridges.hosts.identity import invalid
from carl.runtime.access.tools import HOST_CALL
from carl.runtime.extras import require_extra
from carl_core.errors import InputError

_NAMES = {"claude": "claude", "router": "router", "graph": "langgraph", "nemo": "nemo"}
"""Each adapter's module, and what its agent is called by default."""
_lock = threading.Lock()


class Installed:
    """CARL, in one host. Leaving a `with` block removes it, and so does the end of the process."""

    def __init__(self, agent: identity.Agent, undo: ExitStack) -> None:
        self.name, self.session, self._undo = agent.name, agent.session, undo

    def remove(self) -> None:
        """Record the calls that are still open, put the host back, and revoke the identity."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.remove()


def install(
    host: object,
    name: str | None = None,
    *,
    can: Sequence[str] = (),
    tools: effects.Declarations | None = None,
    project: str | os.PathLike[str] | None = None,
    session: str | None = None,
    minutes: float = identity.DAY,
) -> Installed:
    """Make the host's model an agent called `name`, which may call the operations in `can`.

    `ClaudeAgentOptions`, or a session with a `tool_router`, has its own tools put behind the
    gate; `tools` declares their effects. A list of LangGraph's tools, or a NeMo Agent Toolkit
    `Config`, gains those operations as tools.
    """
    kind = _kind_of(host)
    governs = kind in ("claude", "router")
    if not isinstance(can, list | tuple) or not all(isinstance(each, str) for each in can):
        raise invalid("`can` must be a list of operations.", 'Write can=["data.check", "run.*"].')
    if not governs and (not can or tools is not None):
        fault = "This host is given operations as tools, so it takes `can` and not `tools`."
        raise invalid(fault, 'Write can=["data.check", "run.*"].')
    rules = effects.declared({} if tools is None else tools)
    folder = _folder(project or (getattr(host, "cwd", None) if kind == "claude" else None))
    adapter = import_module(f"{__package__}.{kind}")
    with _lock, ExitStack() as undo:
        if adapter.is_installed(host):
            raise InputError(
                "carl.host.installed",
                "CARL is installed in this host already.",
                "Call `remove()` on what the first `install` returned.",
            )
        called, scope = _NAMES[kind] if name is None else name, [*can, *[HOST_CALL] * governs]
        agent = undo.enter_context(identity.issued(called, scope, folder, session, minutes))
        undo.enter_context(
            adapter.governed(host, agent, rules) if governs else adapter.offered(host, agent, can)
        )
        installed = Installed(agent, lasting := ExitStack())
        atexit.register(lasting.close)
        undo.callback(atexit.unregister, lasting.close)
        lasting.push(undo.pop_all())
    return installed


def _kind_of(host: object) -> str:
    if _is(host, "claude_agent_sdk.types", "ClaudeAgentOptions"):
        return "claude"
    if _is(host, "nat.data_models.config", "Config"):
        return "nemo"
    if isinstance(host, list):
        require_extra("autonomy")
        return "graph"
    if hasattr(host, "tool_router") and not isinstance(host, type):
        return "router"
    raise invalid(
        f"CARL can't be installed in an object of type {type(host).__name__}.",
        "Give ClaudeAgentOptions, a session with a tool_router, the list of tools that is to go "
        "to LangGraph's ToolNode, or a NeMo Agent Toolkit Config.",
    )


def _is(host: object, module: str, name: str) -> bool:
    """Imports nothing: whoever has such a host has imported its library."""
    return isinstance(host, getattr(sys.modules.get(module), name, ()))


def _folder(given: Any) -> Path:
    if isinstance(given or "", str | os.PathLike):
        folder = effects.paths(os.fspath(given or "."), Path.cwd())[-1]
        if folder.is_dir():
            return folder
    raise invalid(f"{given!r} is not a folder.", "Give the project's folder as `project`.")
