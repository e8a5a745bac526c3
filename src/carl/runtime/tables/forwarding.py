"""Migration 6."""

STATEMENTS: tuple[str, ...] = ()
