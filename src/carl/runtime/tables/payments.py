"""Migration 5."""

STATEMENTS: tuple[str, ...] = ()
