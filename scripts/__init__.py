"""Tools for working on CARL. They are no part of the wheel."""
