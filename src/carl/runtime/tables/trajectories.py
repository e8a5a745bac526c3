"""Migration 8: finding the steps that close trajectories. `carl.agent.trajectories` keeps them."""

ACTION = "trajectory"
CLOSES = f"action = '{ACTION}' AND outcome = 'ok'"
"""A model can call a tool of that name, but such a call never ends well."""
PROJECT = "json_extract(step, '$.details.trajectory.project')"
ENDED = "json_extract(step, '$.details.trajectory.ended')"

STATEMENTS: tuple[str, ...] = (
    f"CREATE INDEX steps_closing_trajectories ON steps ({PROJECT}, {ENDED}) WHERE {CLOSES}",
)
