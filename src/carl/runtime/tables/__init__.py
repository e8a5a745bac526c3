"""Migrations of the database that a feature keeps to itself."""
