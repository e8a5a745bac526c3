"""An evolution, as results give it."""

import difflib
from typing import Any

from carl.evolution.deploying import flow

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
    lines = difflib.unified_diff(old, new, "current", "winner", n=len(old) + len(new), lineterm="")
    return "\n".join(lines)
