"""Recipes that filter, de-duplicate and redact a dataset."""
