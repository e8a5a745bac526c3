"""Handles: data, processes and secrets that an agent works with and never sees whole."""
