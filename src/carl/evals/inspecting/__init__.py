"""Inspect AI's tasks, run on our engine."""
