"""The server of a team camp."""
