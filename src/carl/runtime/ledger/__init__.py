"""The signed record of what was done. The gate imports `store`; see docs/ledger.md."""
