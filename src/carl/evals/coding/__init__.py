"""The `code` scorer: a completion's Python, run against its row's tests."""
