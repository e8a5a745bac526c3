"""Agent2Agent: tasks from other agents, tasks for them, and their cards."""
