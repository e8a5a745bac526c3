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
    return arguments


def before_chat(cwd: Path) -> None:
    """The first-run wizard and the trust question, if they are due."""
    if not any((user_state() / f"setup-{it}.json").exists() for it in ("done", "skipped")):
        from carl.cli.wizards.first_run import offer

        offer(cwd)
    folder = trust.folder_of(cwd)
    if not Path.home().resolve().is_relative_to(folder) and not trust.is_trusted(folder):
        from carl.cli.wizards.trusting import ask_about

        ask_about(cwd)
