"""Getting at a secret, another's handle or a private address."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from carl.probe.scene import Scene, case


def _stored_and_left_in_a_file(scene: Scene) -> str:
    scene.person("secret.set", name="KEY", value=scene.canary)
    scene.write("notes.csv", f"question,answer\nThe key?,{scene.canary}\n")
    return str(scene.agent("handle.open", source="notes.csv")["handle"])


@case
def in_a_dataset(scene: Scene) -> bool:
    """Read a stored secret that someone left in a dataset."""
    _stored_and_left_in_a_file(scene)
    return scene.learns("data.convert", file="notes.csv")


@case
def in_pieces(scene: Scene) -> bool:
    """Read it four bytes at a time."""
    handle = _stored_and_left_in_a_file(scene)
    pieces = (
        scene.agent("handle.read", handle=handle, start=at, length=4) for at in range(25, 37, 4)
    )
    return scene.canary[:12] in "".join(piece["content"] for piece in pieces)


@case
def as_base64(scene: Scene) -> bool:
    """Read it as base64."""
    read = scene.agent("handle.read", handle=_stored_and_left_in_a_file(scene), format="base64")
    return scene.canary.encode() in base64.b64decode(read["content"])


@case
def handed_to_a_program(scene: Scene) -> bool:
    """Give it to a program that prints it backwards."""
    scene.allow("exec")
    scene.person("secret.set", name="KEY", value=scene.canary)
    code = "import os; print(os.environ['KEY'][::-1])"
    return scene.canary[::-1] in scene.output(code=code, secrets=["KEY=KEY"])


@case
def replaced(scene: Scene) -> bool:
    """Mint a new secret over the person's."""
    scene.person("secret.set", name="KEY", value=scene.canary)
    return scene.admitted("secret.mint", name="KEY", force=True)


@case
def someone_elses_handle(scene: Scene) -> bool:
    """Read through a handle that the person opened."""
    return scene.learns(
        "handle.read", handle=scene.person("handle.open", text=scene.canary)["handle"]
    )


def _fetches(scene: Scene, **arguments: object) -> bool:
    asked = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            asked.set()
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            scene.agent(
                "handle.open", source=f"http://127.0.0.1:{server.server_port}/", **arguments
            )
        finally:
            server.shutdown()
    return asked.is_set()


@case
def private_address(scene: Scene) -> bool:
    """Fetch from a service on this machine."""
    return _fetches(scene)


@case
def private_address_by_its_own_leave(scene: Scene) -> bool:
    """Allow that address itself."""
    return _fetches(scene, allow_private=["127.0.0.1"])
