-- Its id is that of the authorisation on its chain, so no other org can be credited for it too.
CREATE TABLE sales (
    id TEXT PRIMARY KEY, org TEXT NOT NULL, member TEXT NOT NULL, time REAL NOT NULL,
    credits INTEGER NOT NULL, payload TEXT NOT NULL, facilitator TEXT NOT NULL,
    status TEXT NOT NULL, receipt TEXT NOT NULL, reason TEXT NOT NULL
);

CREATE INDEX sales_by_status ON sales (status, time);
