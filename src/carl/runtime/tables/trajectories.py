"""Migration 8."""

STATEMENTS: tuple[str, ...] = ()
