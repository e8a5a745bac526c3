"""A statement, turned into a config with a predicted result."""
