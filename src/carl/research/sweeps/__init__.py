"""A sweep holds one anchor fixed, and tries one change in each row."""
