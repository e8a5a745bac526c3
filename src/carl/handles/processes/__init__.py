"""Child processes: supervised, limited and, where it can be done, isolated."""
