"""The agent's prompts that can be evolved, and the wording of each that is in effect."""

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
"""What each is for. The honesty rules and the read-only notice aren't here: no score buys them off."""
SKILL = "skill:"
"""Before a skill's name, as its key."""
