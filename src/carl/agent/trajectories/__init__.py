"""What agents did, as trajectories: kept as steps, read back, and written as training data."""
