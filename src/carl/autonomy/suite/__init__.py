"""The agent's own test suite: `carl eval agent`."""
