"""Agreements, witnessed by their hashes in the ledger."""
