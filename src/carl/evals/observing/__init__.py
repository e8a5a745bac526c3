"""`carl observe`: `sources` → `readers` → `spelling` → `table` → `findings` → `picture`."""
