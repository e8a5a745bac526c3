"""The chat agent: its loop, tools, context, sessions, memory and house rules."""
