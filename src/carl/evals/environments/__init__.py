"""Episodes of several turns, in which an environment answers the model and scores it."""
