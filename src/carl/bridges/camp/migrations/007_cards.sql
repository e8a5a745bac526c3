CREATE TABLE cards (
    org TEXT NOT NULL, hash TEXT NOT NULL, member TEXT NOT NULL, summary TEXT NOT NULL,
    card TEXT NOT NULL, published REAL NOT NULL, PRIMARY KEY (org, hash)
);
