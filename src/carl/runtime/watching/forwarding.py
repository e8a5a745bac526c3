"""Whether steps are exported."""


def install() -> None:
    """Called at the start of every operation."""
