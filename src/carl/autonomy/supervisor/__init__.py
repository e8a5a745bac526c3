"""Takes a note in prose to work that has been checked."""
