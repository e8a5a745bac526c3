"""Which evolved prompts are in effect. This table is the truth, and no agent can write it."""

from pathlib import Path

from carl.runtime.database import transaction
from carl.runtime.deployments import canaries, table
from carl.runtime.deployments.canaries import observe

__all__ = ["current", "observe", "text_for", "versions"]


def text_for(project: Path, key: str, default: str, unit: str | None) -> str:
    """`unit` is a session, a note or a request, which a canary keeps in one arm."""
    with transaction() as db:
        found = {each.status: each for each in table.of_target(db, project, key, table.IN_EFFECT)}
        if unit and (canary := found.get("canary")) and canaries.enter(db, canary, unit):
            return canary.text
    return found["live"].text if "live" in found else default


def current(project: Path, key: str) -> str | None:
    with transaction() as db:
        return next((each.text for each in table.of_target(db, project, key, ["live"])), None)


def versions(project: Path, key: str) -> list[str]:
    """Every text that a deployment has put in effect, for all or for a share. Oldest first."""
    with transaction() as db:
        found = table.of_target(db, project, key)
    return [*dict.fromkeys(each.text for each in reversed(found) if each.time)]
