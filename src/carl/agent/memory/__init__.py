"""What the agent remembers, and how it fades."""
