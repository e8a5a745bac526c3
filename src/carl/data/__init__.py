"""Reading datasets into canonical rows, and holding some of them out."""
