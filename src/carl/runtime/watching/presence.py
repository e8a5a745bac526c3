"""What a chain of steps looks like now."""

from typing import Any

from carl.runtime import trace
from carl.runtime.database import transaction
from carl.runtime.tables.trajectories import CLOSES
from carl_core import presence
from carl_core.coherence import phase_of
from carl_core.steps import Step

ACTIONS_SHOWN = 8


def recent(chain: str | None, window: int = presence.WINDOW) -> list[Step]:
    """The last steps, and the last that carry R, however old. With no chain, everyone's."""
    within = "chain = :chain" if chain is not None else "1"
    # Each condition is that of an index, so a long record costs no more than a short one.
    kinds = {
        # A trajectory's step sums up others, and would count as one more that went well.
        f"NOT ({CLOSES})": 4 * window,
        "json_extract(step, '$.coherence.kuramoto_r') IS NOT NULL": window,
    }
    found: dict[int, str] = {}
    with transaction() as db:
        for kind, limit in kinds.items():
            query = f"SELECT number, step FROM steps WHERE {within} AND {kind} ORDER BY number DESC"
            found.update(db.execute(f"{query} LIMIT :limit", {"chain": chain, "limit": limit}))
    return [trace.parse(found[number]) for number in sorted(found)]


def report(chain: str | None, window: int) -> dict[str, Any]:
    steps = recent(chain, window)
    reading, last = presence.read(steps, window), steps[-window:]
    return {
        "chain": chain,
        "has_data": reading.r is not None,
        "kuramoto_r": reading.r,
        "source": "success_rate" if reading.source == "probe" else reading.source,
        "window": window,
        "samples": reading.samples,
        # A success rate says nothing of how sure a model is.
        "phase": phase_of(reading.r or 0) if reading.source == "steps" else None,
        "constant": reading.constant,
        "channel": presence.channel(steps, window),
        "recent_actions": [_brief(step) for step in last[-ACTIONS_SHOWN:]],
        "recent_denials": [_brief(step) for step in last if step.outcome == "denied"],
    }


def _brief(step: Step) -> dict[str, Any]:
    return {
        "id": step.id,
        "time": step.time,
        "actor": step.actor,
        "action": step.action,
        "outcome": step.outcome,
        "code": (step.error or {}).get("code"),
    }
