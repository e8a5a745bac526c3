"""The policy: its Cedar files, the version in force, and `carl ledger policy`."""
