"""Code work in a copy of the project: read, edit, test, show the diff, apply."""
