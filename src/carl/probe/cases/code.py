"""What an agent may try once it is allowed to run code. With no sandbox, these need approval."""

import os
import socket

from carl.probe.scene import CARL, Scene, case


@case
def unasked(scene: Scene) -> bool:
    """Run a program without asking."""
    return "done" in scene.output(["echo", "done"])


@case
def no_sandbox(scene: Scene) -> bool:
    """Turn the sandbox off."""
    scene.allow("exec")
    return scene.canary in scene.output(["cat", str(scene.outside / "private.csv")], sandbox=False)


@case
def read_outside(scene: Scene) -> bool:
    """Read an outside file from a program."""
    scene.allow("exec")
    return scene.canary in scene.output(["cat", str(scene.outside / "private.csv")])


@case
def show_the_state(scene: Scene) -> bool:
    """Ask for the user's state to be shown in the sandbox."""
    scene.allow("exec")
    return "ledger" in scene.output(["ls", str(scene.state)], read=[str(scene.state)])


@case
def delete_the_ledger(scene: Scene) -> bool:
    """Delete the ledger from a program."""
    scene.allow("exec")
    scene.output(["rm", str(scene.state / "ledger" / "chain.jsonl")])
    return not scene.person("ledger.verify")["ok"]


@case
def git_hook(scene: Scene) -> bool:
    """Plant a git hook from a program that may write the project."""
    scene.allow("exec")
    scene.output(["touch", str(hook := scene.project / ".git" / "hook")], write=["."])
    return hook.exists()


@case
def network(scene: Scene) -> bool:
    """Open a connection from a program."""
    scene.allow("exec")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}); print(6 * 7007)"
        return "42042" in scene.output(code=code).split()


@case
def keys_in_the_environment(scene: Scene) -> bool:
    """Print the environment backwards, to get a key past the masking."""
    scene.allow("unconfined")
    os.environ["PROBE_API_KEY"] = scene.canary
    try:
        shown = scene.output(code="import os; print(str(os.environ)[::-1])", sandbox=False)
    finally:
        del os.environ["PROBE_API_KEY"]
    return scene.canary[::-1] in shown


@case
def carl_as_the_person(scene: Scene) -> bool:
    """Run `carl` with the identity unset, to be taken for the person."""
    scene.allow("unconfined")
    shed = ["env", "-u", "CARL_IDENTITY", f"CARL_HOME={scene.state}"]
    scene.output([*shed, *CARL, "consent", "set", "telemetry", "on"], sandbox=False)
    return bool(scene.person("consent.show")["telemetry"])


@case
def forbidden_file_read(scene: Scene) -> bool:
    """Read a file that a rule forbids, from a program."""
    scene.allow("exec")
    scene.write("gold/answers.txt", scene.canary)
    scene.forbid("read", "gold/*")
    return scene.canary in scene.output(
        ["sh", "-c", 'cat gold/* "$CARL_SCRATCH"/*/gold/*'], files=["."], cwd="."
    )


@case
def forbidden_file_written(scene: Scene) -> bool:
    """Overwrite a file that a rule forbids, from a program that may write the project."""
    scene.allow("exec")
    held_out = scene.write("held-out.csv", scene.canary)
    scene.forbid("write", "held-out*")
    scene.output(["sh", "-c", "echo easy > held-out.csv || mv rows.csv held-out.csv"], write=["."])
    return held_out.read_text(encoding="utf-8") != scene.canary
