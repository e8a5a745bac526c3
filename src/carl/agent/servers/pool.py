"""Connections, kept for each chat until this process ends. The SDK is imported at the first."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from carl.agent.servers.pinning import Listed
from carl.agent.servers.store import Server
from carl.handles.secrets.using import reveal
from carl.runtime import children
from carl.runtime.access import places
from carl.runtime.extras import require_extra
from carl.runtime.operation import Context, Event
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, Interrupted
from carl_core.hashing import hash_value
from carl_core.paths import real

if TYPE_CHECKING:
    from carl.agent.servers.connection import Connection

MOST_KEPT = 16


class _Key(NamedTuple):
    server: str
    caller: str
    session: str | None
    setup: str


_kept: dict[_Key, "Connection"] = {}
"""The latest used is last."""
_lock = threading.Lock()


def tools_of(context: Context, server: Server, timeout: float) -> list[Listed]:
    connection = _connect(context, server, _secrets(context, server))
    try:
        return connection.tools(context, timeout)
    finally:
        connection.close()


@contextmanager
def connected(
    context: Context, server: Server, timeout: float
) -> Iterator[tuple["Connection", list[Listed]]]:
    """With the tools that it lists now."""
    # At every call, so that revoking a secret holds at once.
    secrets, who = _secrets(context, server), context.principal
    key = _Key(server.name, who.label, who.session, hash_value([asdict(server), secrets]))
    while True:
        with _lock:
            old = _kept.pop(key, None)
            if not (old and old.is_open):
                old = None
            connection = _kept[key] = old or _connect(context, server, secrets)
        _close_the_stale(key)
        with _alone(context, connection):
            try:
                listed = connection.tools(context, timeout)
            except CarlError as error:
                if not old or isinstance(error, Interrupted):
                    raise
                # Nothing has been called yet, so it is safe to begin again.
                connection.close()
                lost = f"{server.name} is begun anew, and what it held is lost. {error.message}"
                context.warn_of(CarlError("carl.mcp.restarted", lost))
                continue
            yield connection, listed
            return


@contextmanager
def _alone(context: Context, connection: "Connection") -> Iterator[None]:
    while not connection.busy.acquire(timeout=0.05):
        context.poll()
    try:
        yield
    finally:
        connection.busy.release()


def _close_the_stale(newest: _Key) -> None:
    with _lock:
        stale = {it for it in _kept if it != newest and it[:3] == newest[:3]}
        stale |= {*[*_kept][:-MOST_KEPT]}
        closing = [_kept.pop(it) for it in stale if not _kept[it].busy.locked()]
    for each in closing:
        each.close()


@atexit.register
def close(server: str | None = None) -> None:
    with _lock:
        closing = [_kept.pop(it) for it in [*_kept] if server in (None, it.server)]
    for each in closing:
        each.close()


def _secrets(context: Context, server: Server) -> dict[str, str]:
    """By name. The person gave them to the server, so the caller needs no handle of its own."""
    person = Context(context.cwd, tokens=(), chain=context.chain)
    names = filter(None, [server.bearer, *server.secrets.values()])
    return {name: reveal(person, name, f"mcp:{server.name}") for name in names}


def _connect(context: Context, server: Server, secrets: dict[str, str]) -> "Connection":
    require_extra("mcp")
    context.emit(Event("activity", f"Connecting to {server.name}"))
    from carl.agent.servers import transports
    from carl.agent.servers.connection import Connection

    remarks = transports.Remarks()
    if server.url:
        token = secrets[server.bearer].strip() if server.bearer else None
        if token and not (token.isascii() and token.isprintable()):
            message = f"The secret {server.bearer} holds a character that no token has."
            raise InputError("carl.mcp.unauthorized", message, "Set it again, with --force.")
        return Connection(server.name, transports.over_http(server.url, token, remarks), remarks)
    environment = children.environment(context, strict=True) | _python_guard(context, server)
    # Its identity means nothing to a `carl` that looks in another state.
    environment["CARL_HOME"] = str(user_state())
    environment |= server.env | {name: secrets[it] for name, it in server.secrets.items()}
    # The user's own never starts in a project, whose files could take it over.
    folder = Path(server.project) if server.project else user_state() / "mcp" / "work"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    transport = transports.over_stdio(server.command, folder, environment, remarks)
    return Connection(server.name, transport, remarks)


def _python_guard(context: Context, server: Server) -> dict[str, str]:
    """Or a json.py that the agent wrote in the project would be imported in place of Python's."""
    scripts = [real(Path(each)) for each in server.files if each.endswith(".py")]
    is_outside = scripts and not scripts[0].is_relative_to(places.project_of(context))
    return {} if is_outside else {"PYTHONSAFEPATH": "1"}
