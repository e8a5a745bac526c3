"""An evolution, as results give it."""

import difflib
import re
from typing import Any

from carl.evolution.deploying import flow

LONG_LINE = 100
_AFTER_A_SENTENCE = re.compile(r"(?<=[^\d\s][.!?])(?= )|(?<=[\u3002\uff01\uff1f])(?=.)")
_BRIEF = (
    *("run_id", "name", "kind", "target", "status", "state", "outcome", "created_at", "project"),
    *("round", "spent", "budget", "gate"),
)
_WHOLE = (
    *("finished_at", "run_dir", "file", "started_by", "proposer", "described", "examples"),
    *("current", "winner", "higher_is_better", "pass_fail", "candidates", "frontier", "rounds"),
    *("stopped_by", "warnings", "failure"),
)


def brief(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: stored[key] for key in _BRIEF} | {"deployment": flow.standing(stored["run_id"])}


def whole(stored: dict[str, Any]) -> dict[str, Any]:
    changed = stored["winner"] and diff(stored["current"], stored["winner"])
    return brief(stored) | {key: stored[key] for key in _WHOLE} | {"diff": changed}


def diff(before: str, after: str) -> str:
    """With all of both texts, since whoever approves the one should have read it."""
    old, new = (text.split("\n") if text else [] for text in (before, after))
    if any(len(each) > LONG_LINE for each in (*old, *new)):
        # Or one new word would mark a whole paragraph as changed.
        old, new = (
            [it for each in own for it in _AFTER_A_SENTENCE.split(each)] for own in (old, new)
        )
    lines = difflib.unified_diff(old, new, "current", "winner", n=len(old) + len(new), lineterm="")
    return "\n".join(lines)
