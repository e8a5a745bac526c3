"""Managed training at the camp: `vetting` → `records` → `worker` → `child` → `workplace`."""
