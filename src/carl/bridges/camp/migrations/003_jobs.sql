-- `submission`, `results`, `failure` and `process` are JSON. `process` is set while one may be alive.
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, org TEXT NOT NULL, member TEXT NOT NULL,
    key TEXT NOT NULL, name TEXT NOT NULL, model TEXT NOT NULL, status TEXT NOT NULL,
    price INTEGER NOT NULL, refunded INTEGER NOT NULL DEFAULT 0,
    step INTEGER NOT NULL DEFAULT 0, total_steps INTEGER,
    created REAL NOT NULL, started REAL, finished REAL,
    failure TEXT, process TEXT, submission TEXT NOT NULL, results TEXT
);

CREATE INDEX jobs_by_org ON jobs (org, number);

CREATE INDEX jobs_by_status ON jobs (status, number);

CREATE TABLE pieces (
    org TEXT NOT NULL, hash TEXT NOT NULL, size INTEGER NOT NULL, kept_until REAL NOT NULL,
    PRIMARY KEY (org, hash)
);
