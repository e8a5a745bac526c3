"""How times and scores are put into words."""

from datetime import date, datetime
from typing import Any


def log_line(event: dict[str, Any]) -> str:
    label = f"{event['kind'].capitalize()}: " if event["kind"] in ("warning", "error") else ""
    return f"{datetime.fromtimestamp(event['time']):%H:%M:%S}  {label}{event['message']}"


def local_time(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}"


def moment(seconds: float) -> str:
    """Short, for a table."""
    at = datetime.fromtimestamp(seconds)
    return f"{at:%H:%M:%S}" if at.date() == date.today() else f"{at:%m-%d %H:%M}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def score(gate: dict[str, Any], key: str) -> str:
    if gate[key] is None:
        return "?"
    return f"{gate[key]:.1%}" if gate["pass_fail"] else f"{gate[key]:.3f}"


def gain(gate: dict[str, Any]) -> str:
    if gate["gain"] is None:
        return "none measured"
    factor, digits, unit = (100, 1, " points") if gate["pass_fail"] else (1, 3, "")
    # One row gives an unbounded interval, which is stored as null.
    middle, low, high = (
        "?" if gate[key] is None else f"{gate[key] * factor:+z.{digits}f}"
        for key in ("gain", "low", "high")
    )
    return f"{middle}{unit} (95% interval {low} to {high})"
