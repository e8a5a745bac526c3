CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE orgs (
    id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE COLLATE NOCASE, tier TEXT NOT NULL,
    credits INTEGER NOT NULL DEFAULT 0 CHECK (credits >= 0)
);

CREATE TABLE members (
    id TEXT PRIMARY KEY, org TEXT NOT NULL, name TEXT NOT NULL COLLATE NOCASE,
    role TEXT NOT NULL, tier TEXT, removed REAL
);

CREATE UNIQUE INDEX members_by_name ON members (org, name) WHERE removed IS NULL;

-- With '' for a member, it is the whole org's.
CREATE TABLE grants (
    org TEXT NOT NULL, member TEXT NOT NULL, entitlement TEXT NOT NULL,
    PRIMARY KEY (org, member, entitlement)
);

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY, kind TEXT NOT NULL, member TEXT NOT NULL, session TEXT NOT NULL,
    expires REAL NOT NULL, bound_to TEXT
);

CREATE INDEX tokens_by_session ON tokens (session);

CREATE INDEX tokens_by_end ON tokens (expires);

CREATE TABLE credit_changes (
    number INTEGER PRIMARY KEY, org TEXT NOT NULL, reference TEXT NOT NULL, member TEXT,
    amount INTEGER NOT NULL, reason TEXT NOT NULL, time REAL NOT NULL, UNIQUE (org, reference)
);

CREATE TABLE answers (
    org TEXT NOT NULL, key TEXT NOT NULL, request TEXT NOT NULL, answer TEXT NOT NULL,
    PRIMARY KEY (org, key)
);
