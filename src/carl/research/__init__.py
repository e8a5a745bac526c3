"""Experiments over many runs: sweeps, the tuner and the audit."""
