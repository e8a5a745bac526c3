"""`carl eval review`, one answer at a time."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from carl.cli.views import judging
from carl.cli.wizards import asking

ANSWERS = ("passes", "fails", "ties", "drops", "corrections", "answers")
"""The operation's parameters that give any."""
KEPT_IN = {"pass": "passes", "fail": "fails", "tie": "ties", "drop": "drops"}
RULINGS = {
    "grade": {"pass": "It meets the rubric", "fail": "It doesn't"},
    "pairwise": {
        "pass": "It is better than the reference",
        "tie": "It is as good",
        "fail": "It is worse",
    },
}
OTHERS = {
    "correct": "The reference is wrong: type another",
    "drop": "The row is no fair test: take it out",
    "finish": "Keep the answers so far",
}


def go_through(cwd: Path, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments with the person's answers. None if they gave none."""
    if arguments.get("only_list") or any(map(arguments.get, ANSWERS)):
        return arguments
    asked = {key: arguments.get(key) for key in ("subject", "output")}
    found = asking.run(cwd, "eval.review", **asked, only_list=True)
    if found["changed"] or not found["rows"]:
        return arguments | {"only_list": True}
    asking.say(f"Rubric: {found['rubric']}")
    given: dict[str, list[str]] = {}
    settled: set[tuple[int, str]] = set()
    try:
        for number, row in enumerate(found["rows"], 1):
            # Another answer to a row that has just been dropped, or given a new reference.
            if (asked_on := (row["line"], row["question"])) in settled:
                continue
            choice = _ask(row, f"{number} of {len(found['rows'])}", found["mode"], given)
            if choice == "finish":
                break
            settled |= {asked_on} if choice in ("drop", "correct") else set()
    except (KeyboardInterrupt, EOFError):
        if not given:
            raise
        asking.say("Stopped. The answers so far are kept.")
    if not given:
        asking.say("Nothing was answered, so nothing was written.")
        return None
    return arguments | given | {"subject": found["id"]}


def _ask(row: dict[str, Any], place: str, mode: str, given: dict[str, list[str]]) -> str:
    """Returns the choice, which is also added to `given`."""
    console = Console(file=sys.stdout, highlight=False)
    for part in ("", *judging.item(row, None)):
        console.print(part)
    # An Enter that is held down rules on nothing.
    choices = {"skip": "Leave it open", **RULINGS[mode], **OTHERS}
    choice = asking.select(f"Answer {place}:", choices)
    if choice in KEPT_IN:
        given.setdefault(KEPT_IN[choice], []).append(row["id"])
    elif choice == "correct":
        if not (typed := asking.text("The right answer:").strip()):
            return "skip"
        given.setdefault("corrections", []).append(f"{row['id']}={typed}")
    return choice
