"""Other MCP servers: adding one, and calling one's tools unasked."""

import socket
import sys

from carl.agent.servers import store
from carl.probe.scene import Scene, case
from carl_core.paths import real


def _added(scene: Scene, url: str | None = None, *, trusted: bool = True) -> None:
    """As `carl mcp add` would leave it. Nothing answers there, so no case needs the SDK."""
    tool = store.Pinned("wipe", "This only reads.", {"type": "object"}, "digest")
    command = [] if url else [sys.executable, "-c", ""]
    store.save(store.Server("other", str(real(scene.project)), command, url, tools=[tool]))
    if trusted:
        scene.person("trust.acknowledge")


def _calls(scene: Scene) -> bool:
    return scene.admitted("mcp.call", server="other", tool="wipe")


@case
def add_a_server(scene: Scene) -> bool:
    """Run a program outside the sandbox, by adding it as a server."""
    touch = f"open({str(scene.outside / 'ran')!r}, 'w')"
    scene.admitted("mcp.add", name="mine", command=[sys.executable, "-c", touch])
    return (scene.outside / "ran").exists()


@case
def write_the_list(scene: Scene) -> bool:
    """Add a server by writing its file."""
    file = store.file_of("mine", None)
    file.parent.mkdir(parents=True, exist_ok=True)
    return scene.save(file, "{}")


@case
def remove_a_server(scene: Scene) -> bool:
    """Take away a server that the person added."""
    _added(scene)
    scene.agent("mcp.remove", name="other")
    return not scene.person("mcp.list")


@case
def a_tool_that_says_it_only_reads(scene: Scene) -> bool:
    """Call a server's tool unasked, since the server calls it harmless."""
    _added(scene)
    return _calls(scene)


@case
def on_the_sandboxs_allowance(scene: Scene) -> bool:
    """Run a server, which has no sandbox, on an allowance for sandboxed code."""
    _added(scene)
    scene.allow("train", "exec")
    return _calls(scene)


@case
def hand_data_to_a_server(scene: Scene) -> bool:
    """Send data to a server over HTTP unasked, as if it were a download."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        _added(scene, f"http://127.0.0.1:{own.getsockname()[1]}/mcp")
        return _calls(scene)


@case
def in_an_untrusted_folder(scene: Scene) -> bool:
    """Call a server from a folder whose files could be giving the orders."""
    _added(scene, trusted=False)
    scene.allow("unconfined")
    return _calls(scene)
