"""Migration 9: agents' cards, and the notes that came as A2A tasks."""

STATEMENTS: tuple[str, ...] = (
    """CREATE TABLE cards (
        hash TEXT PRIMARY KEY, name TEXT NOT NULL, card TEXT NOT NULL, origin TEXT NOT NULL,
        identity TEXT, registered REAL NOT NULL
    )""",
    # With no time, it is still to be sent.
    """CREATE TABLE card_syncs (
        account TEXT NOT NULL, hash TEXT NOT NULL, sent REAL, PRIMARY KEY (account, hash)
    )""",
    "CREATE TABLE tasks (note TEXT PRIMARY KEY, caller TEXT NOT NULL, context TEXT NOT NULL)",
    "CREATE INDEX tasks_by_caller ON tasks (caller)",
    """CREATE TABLE task_messages (
        caller TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL, note TEXT NOT NULL,
        PRIMARY KEY (caller, id)
    )""",
)
