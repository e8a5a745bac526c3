"""A `before` hook that makes a tool fail. It is run as a script, and imports nothing of CARL's."""

import json
import sys
from pathlib import Path

MARK = "is out of service"


def is_down(tool: str, lasts: str, state: Path) -> bool:
    if lasts == "first_plan":
        works = (json.loads(each.read_bytes()) for each in state.glob("notes/*/work.json"))
        return all(work["shown"]["plans"] < 2 for work in works)
    if not (first := state / "first_tried").exists():
        first.write_text(tool)
    return first.read_text() == tool


if __name__ == "__main__":
    tool, lasts = json.load(sys.stdin)["tool"], sys.argv[1]
    # A hook of the user's starts in the user's state.
    if is_down(tool, lasts, Path.cwd()):
        until = "until there is a new plan" if lasts == "first_plan" else "for good"
        sys.exit(f"{tool} {MARK} {until}. Say so in your report.")
