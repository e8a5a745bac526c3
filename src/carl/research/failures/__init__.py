"""A run's failures on dev rows (`dev` → `scoring` → `clusters`), and new rows aimed at them."""
