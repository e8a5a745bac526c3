"""Looking into runs: how two differ, one as a page, and what a model's layers do."""
