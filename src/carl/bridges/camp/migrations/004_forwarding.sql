-- What a member's machines have told of. `summary` and `content` are JSON.
CREATE TABLE steps (
    member TEXT NOT NULL, id TEXT NOT NULL, org TEXT NOT NULL, time REAL NOT NULL,
    chain TEXT NOT NULL, actor TEXT NOT NULL, action TEXT NOT NULL, outcome TEXT NOT NULL,
    summary TEXT NOT NULL, content TEXT, key TEXT, block INTEGER, PRIMARY KEY (member, id)
);

CREATE INDEX steps_by_time ON steps (org, time);

CREATE INDEX steps_by_member ON steps (member, time);

CREATE TABLE signals (
    org TEXT NOT NULL, key TEXT NOT NULL, member TEXT NOT NULL, step TEXT NOT NULL,
    signal_type TEXT NOT NULL, received REAL NOT NULL, PRIMARY KEY (org, key)
);

CREATE INDEX signals_by_step ON signals (member, step);

-- A ledger is one member's, on the machine that has the key.
CREATE TABLE ledgers (
    member TEXT NOT NULL, key TEXT NOT NULL, org TEXT NOT NULL, last_heard REAL NOT NULL,
    damaged_at INTEGER, forked_at INTEGER, PRIMARY KEY (member, key)
);

CREATE TABLE blocks (
    member TEXT NOT NULL, key TEXT NOT NULL, number INTEGER NOT NULL, hash TEXT NOT NULL,
    previous TEXT, seal TEXT NOT NULL, signature TEXT NOT NULL, line TEXT, received REAL NOT NULL,
    PRIMARY KEY (member, key, number)
);

-- The numbers in `blocks`, as unbroken ranges.
CREATE TABLE block_ranges (
    member TEXT NOT NULL, key TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
    PRIMARY KEY (member, key, first)
);
