"""Steps and blocks, to the camp: `hook` → `outbox` → `sending`, as `signals` and `seals`."""
