"""Where rows come from. A source is an absolute path, or the name of a Hub dataset."""

from pathlib import Path


def locate(reference: str, folder: Path) -> str:
    """The source that a user means, with a relative path taken from `folder`."""
    return str((folder / Path(reference).expanduser()).resolve())


def is_remote(source: str) -> bool:
    return not Path(source).is_absolute()


def short_name(source: str) -> str:
    """For messages."""
    return source if is_remote(source) else Path(source).name
