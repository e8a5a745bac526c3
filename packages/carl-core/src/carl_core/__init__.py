"""The parts of CARL that need only the standard library."""

__version__ = "0.1.0"
