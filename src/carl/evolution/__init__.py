"""Prompts that improve from their failures: the search, its verdict, and deployment."""
