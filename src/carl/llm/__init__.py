"""Chat providers, and what their calls cost."""
