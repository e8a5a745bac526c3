-- The public halves. The newest one signs, and its voucher is signed by the one before it.
CREATE TABLE signing_keys (
    number INTEGER PRIMARY KEY AUTOINCREMENT, x TEXT NOT NULL UNIQUE, voucher TEXT, retired REAL
);
