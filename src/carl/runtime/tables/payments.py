"""Migration 5."""

STATEMENTS: tuple[str, ...] = (
    """CREATE TABLE payments (
        id TEXT PRIMARY KEY, time REAL NOT NULL, status TEXT NOT NULL, request TEXT NOT NULL,
        url TEXT NOT NULL, actor TEXT NOT NULL, sessions TEXT NOT NULL,
        microdollars INTEGER NOT NULL CHECK (microdollars > 0), coin TEXT NOT NULL,
        network TEXT NOT NULL, pay_to TEXT NOT NULL, holder TEXT, authorization TEXT,
        expires REAL, receipt TEXT, http_status INTEGER, truncated INTEGER, reason TEXT
    )""",
    "CREATE INDEX payments_by_time ON payments (time)",
    "CREATE INDEX payments_by_request ON payments (request)",
    "CREATE INDEX payments_held ON payments (id) WHERE holder IS NOT NULL",
    "CREATE TABLE payment_keys (key TEXT PRIMARY KEY, payment TEXT NOT NULL)",
)
