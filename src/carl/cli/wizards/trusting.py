"""The question at the start of a chat, or of a note, in a folder that isn't trusted."""

from pathlib import Path

from carl.cli.wizards import asking
from carl.cli.wizards.asking import run, say


def ask_about(cwd: Path, otherwise: str) -> None:
    shown, status = None, run(cwd, "trust.status")
    # A yes is for what was shown, and a file may change while the question is open.
    while status != shown:
        asking.show("trust.status", shown := status, asking=True)
        with asking.leaving_with("Nothing was trusted."):
            if not asking.confirm("Trust this folder?"):
                say(otherwise)
                return
        status = run(cwd, "trust.status")
    run(cwd, "trust.acknowledge")
