"""Results for people, one module for each family of commands."""
