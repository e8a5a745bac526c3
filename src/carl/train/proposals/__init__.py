"""What to train next: a change to a run's config, and the reason."""
