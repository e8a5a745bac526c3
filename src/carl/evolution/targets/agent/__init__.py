"""A prompt or skill of the agent, scored by replaying its decisions and by the agent suite."""
