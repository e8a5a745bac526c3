"""Migration 8: the prompts that were deployed, and who was in a canary."""

STATEMENTS: tuple[str, ...] = (
    """CREATE TABLE deployments (
        number INTEGER PRIMARY KEY AUTOINCREMENT, evolution TEXT NOT NULL UNIQUE,
        project TEXT NOT NULL, target TEXT NOT NULL, status TEXT NOT NULL, record TEXT NOT NULL
    )""",
    "CREATE INDEX deployments_by_target ON deployments (project, target)",
    """CREATE TABLE canary_units (
        unit TEXT NOT NULL, evolution TEXT NOT NULL, score REAL, PRIMARY KEY (unit, evolution)
    )""",
)
