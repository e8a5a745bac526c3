"""Checks of what an agent says it did. None of them asks a model."""
