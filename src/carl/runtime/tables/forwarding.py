"""Migration 6: what is to be sent to a camp. `carl.camp.forwarding.outbox` keeps these."""

STATEMENTS: tuple[str, ...] = (
    # A row for each change of login or consent. While nobody is signed in, the account is ''.
    """CREATE TABLE stretches (
        number INTEGER PRIMARY KEY, since REAL NOT NULL, account TEXT NOT NULL,
        telemetry INTEGER NOT NULL, content INTEGER NOT NULL
    )""",
    """CREATE TABLE unsent_steps (
        number INTEGER PRIMARY KEY, step TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
        content INTEGER NOT NULL
    )""",
    "CREATE INDEX unsent_steps_by_account ON unsent_steps (account, number)",
    """CREATE TABLE camp_blocks (
        step TEXT NOT NULL UNIQUE, account TEXT NOT NULL, content INTEGER NOT NULL,
        state TEXT NOT NULL DEFAULT 'waiting', key TEXT, block INTEGER, error TEXT
    )""",
    "CREATE INDEX camp_blocks_by_state ON camp_blocks (account, state, key, block)",
    """CREATE TABLE forwarding_faults (
        account TEXT PRIMARY KEY, error TEXT NOT NULL, told INTEGER NOT NULL
    )""",
)
