"""House rules: the project's and the user's own."""
