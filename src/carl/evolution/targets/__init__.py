"""What can be evolved: a project's system prompt, or a prompt or skill of the agent."""
