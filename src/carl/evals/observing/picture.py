"""A history as the result of `carl observe`."""

from pathlib import Path
from typing import Any

from carl.evals.observing.findings import findings
from carl.evals.observing.history import Curve, History
from carl_core.curves import span_means

POINTS = 70
"""One for each column of a plot."""


def picture(history: History, path: Path) -> dict[str, Any]:
    most = max(12, POINTS // max(1, len(history.stages) // 2))
    return {
        "source": {"kind": history.kind, "name": history.name, "path": str(path)},
        "run_id": history.run_id,
        "status": history.status,
        "step": history.stages[-1].last_step if history.stages else 0,
        "total_steps": history.total_steps,
        "verdict": (history.held_out or {}).get("verdict"),
        "findings": findings(history),
        "stages": [
            {
                "name": stage.name,
                "first_step": stage.first_step,
                "last_step": stage.last_step,
                "curves": {name: _outline(curve, most) for name, curve in stage.curves.items()},
            }
            for stage in history.stages
        ],
        "notes": history.notes,
    }


def _outline(curve: Curve, most: int) -> dict[str, Any]:
    values = curve.values
    return {
        "count": len(values),
        "last": values[-1] if values else None,
        "low": min(values, default=None),
        "high": max(values, default=None),
        "not_finite": len(curve.broken),
        "steps": [round(step) for step in span_means(curve.steps, most)],
        "values": [float(f"{mean:.6g}") for mean in span_means(values, most)],
    }
