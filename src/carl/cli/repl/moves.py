"""The greeting, and its keyed moves. A move is its letter alone on the line."""

from pathlib import Path
from typing import NamedTuple

from carl.cli.repl.screen import styled
from carl_core import __version__


class Move(NamedTuple):
    intent: str
    about: str
    prompt: str
    """For the agent."""
    commands: tuple[str, ...]
    """In its place, when there is no provider."""
    then: str = ""
    """What is left on the line after those."""
    hint: str = ""


MOVES = {
    "e": Move(
        "explore",
        "see the data and runs that are here",
        "Look at the data, config and runs here. Say briefly what there is, and what to do next.",
        ("/status", "/file list", "/run list"),
        hint="Next: /data check FILE shows what CARL makes of a dataset.",
    ),
    "t": Move(
        "train",
        "plan a training run",
        "Help me train a model on the data here. Check the data, and show me the plan first.",
        ("/train --dry-run --no-estimate",),
        "/train",
    ),
    "v": Move(
        "evaluate",
        "see whether the last run helped",
        "Did my latest run make the model better? Explain the evidence. With no run, say how to "
        "score a model on the data here.",
        ("/run list",),
        hint="Next: /run show RUN has a run's verdict, and /eval run MODEL scores any model.",
    ),
    "s": Move("sticky", "leave a note for later", "", (), "/sticky "),
}


def greeting(cwd: Path, *, moves: bool) -> str:
    home = Path.home()
    folder = Path("~") / cwd.relative_to(home) if cwd.is_relative_to(home) else cwd
    lines = [styled(f"CARL {__version__}", "bold") + styled(f"  {folder}", "dim")]
    if moves:
        keyed = (
            move.intent.replace(key, styled(f"[{key}]", "cyan"), 1) for key, move in MOVES.items()
        )
        lines += ["", "  ".join(keyed), styled("A letter and Enter, or say what you want.", "dim")]
    return "\n".join(lines)
