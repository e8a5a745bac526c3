"""A score and a gain, in words."""

from typing import Any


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
