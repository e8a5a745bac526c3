"""A search over hyperparameters, whose winner must then prove itself."""

CONFIGS = "research/tunes"
"""Where in the project the best configs go."""
