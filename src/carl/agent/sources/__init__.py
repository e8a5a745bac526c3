"""Documents, repositories and model cards, kept as passages that can be searched."""
