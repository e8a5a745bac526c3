"""Questions at a terminal. Whatever they change, they change through the gate.

For a start with no questions, run `carl init --skip` and `carl trust acknowledge` first.
"""

from pathlib import Path
from typing import Any

from carl.runtime import trust
from carl.runtime.project import user_state


def complete(name: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments to run the operation with. None if the user left, or all is done."""
    if name == "init" and not (arguments.get("yes") or arguments.get("skip")):
        from carl.cli.wizards.first_run import set_up

        set_up(Path.cwd(), arguments)
        return None
    if name == "env" and not arguments.get("step"):
        from carl.cli.wizards.interview import interview

        return interview(Path.cwd(), arguments)
    if name == "eval.review":
        from carl.cli.wizards.reviewing import go_through

        return go_through(Path.cwd(), arguments)
    return arguments


def before_chat(cwd: Path) -> None:
    """The first-run wizard and the trust question, if they are due."""
    if not any((user_state() / f"setup-{it}.json").exists() for it in ("done", "skipped")):
        from carl.cli.wizards.first_run import offer

        offer(cwd)
    _ask_for_trust(cwd, "Going on with read-only tools. `/trust acknowledge` changes that.")


def after_a_note(cwd: Path, note: dict[str, Any]) -> None:
    """So that it isn't found untouched in the morning."""
    if note["kind"] == "prose":
        _ask_for_trust(cwd, "The note waits until you run `carl trust acknowledge`.")
    if note["heartbeat"]:
        return
    from carl.cli.wizards import asking

    with asking.leaving_with("The note is in the queue. `carl heartbeat start` works it."):
        if asking.confirm("Start a heartbeat in the background?", default=True):
            asking.show("heartbeat.start", asking.run(cwd, "heartbeat.start"))


def _ask_for_trust(cwd: Path, otherwise: str) -> None:
    folder = trust.folder_of(cwd)
    if not Path.home().resolve().is_relative_to(folder) and not trust.is_trusted(folder):
        from carl.cli.wizards.trusting import ask_about

        ask_about(cwd, otherwise)
