"""Scorers, held-out evaluation, and the gate that turns two evaluations into a verdict."""
