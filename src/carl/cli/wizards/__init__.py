"""Questions at a terminal. Whatever they change, they change through the gate.

For a start with no questions, run `carl init --skip` and `carl trust acknowledge` first.
"""

from pathlib import Path
from typing import Any


def complete(name: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments to run the operation with. None if the user left, or all is done."""
    return arguments


def before_chat(cwd: Path) -> None:
    """The first-run wizard and the trust question, if they are due."""
