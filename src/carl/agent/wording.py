"""The agent's prompts that can be evolved, and the wording of each that is in effect."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from carl.agent import conditions
from carl.agent.skills.document import FILE, Skill
from carl.runtime import deployments
from carl.runtime.database import transaction
from carl.runtime.deployments import table
from carl_core.errors import CarlError

PROMPTS = {
    "role": "Who the chat agent is, and how it answers",
    "tool_use": "When the chat agent uses a tool, and where paths start",
    "training_steps": "The chat agent's order of calls for training",
    "worker.conduct": "What every worker on a sticky note is told first",
    "worker.data": "How the data worker checks, curates and writes rows",
    "worker.eval": "How the eval worker compares runs and explains failures",
    "worker.train": "How the train worker trains and sweeps",
    "worker.optimize": "How the optimize worker speeds a config up",
    "worker.code": "How the code worker changes code",
}
"""What each is for. The honesty rules and the read-only notice are fixed: no score buys them."""
SKILL = "skill:"
"""Before a skill's name, as its key."""


@dataclass(frozen=True)
class Wording:
    project: Path | None = None
    """With None, nothing is deployed."""
    unit: str | None = None
    """The chat session or the note, which a canary keeps in one arm."""

    def text(self, key: str, written: str) -> str:
        """A candidate that is being scored, or else what is deployed, or else what is `written`."""
        assert key in PROMPTS or key.startswith(SKILL), key
        if key in (imposed := conditions.current().texts):
            return imposed[key]
        return (
            deployments.text_for(self.project, key, written, self.unit) if self.project else written
        )

    def of_skill(self, skill: Skill, warn: Callable[[CarlError], None]) -> str:
        """Its instructions. An edit of its file outranks whatever was evolved before the edit."""
        key = SKILL + skill.name
        text = self.text(key, skill.body)
        if text == skill.body or key in conditions.current().texts:
            return text
        assert self.project
        with transaction() as db:
            deployed = table.of_target(db, self.project, key)
        # Each deployment was compared with the one before it, and the first with the file.
        evolution, source = None, text
        for each in deployed:
            if each.time and each.text == source:
                evolution, source = evolution or each.evolution, each.before
                if source == skill.body:
                    return text
        warn(
            CarlError(
                "carl.evolve.edited",
                f"{skill.folder / FILE} is not the text that evolution {evolution} began from, "
                "so the file is used, and not the evolved text.",
                f"`carl evolve rollback {evolution}` ends that deployment.",
            )
        )
        return skill.body
