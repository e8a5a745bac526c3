"""Migration 9."""

STATEMENTS: tuple[str, ...] = ()
