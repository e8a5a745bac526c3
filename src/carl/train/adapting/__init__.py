"""The test-time update: small steps on a copy of an adapter, kept only on evidence."""
