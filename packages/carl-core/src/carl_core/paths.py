"""Where a path really leads, so that what is checked is what is opened."""

import os
from pathlib import Path

from carl_core.errors import InputError

_MOST_ROUNDS = 40


def real(path: str | Path) -> Path:
    """It has no link in it, or else can't be opened. Unlike `Path.resolve`, a loop is no error."""
    found = first = os.path.realpath(path)
    # Before Python 3.13, `loop/../link` comes out as `link`, which may still lead anywhere.
    for _ in range(_MOST_ROUNDS):
        if (again := os.path.realpath(found)) == found:
            return Path(found)
        found = again
    return Path(first)


def located(given: str, folder: str | Path) -> Path:
    """The real path that someone in `folder` means. A name such as Word's ~$draft.docx stays."""
    try:
        return real(Path(folder, os.path.expanduser(given)))  # noqa: PTH111 - `Path` raises for it
    except ValueError as error:
        raise InputError(
            "carl.usage.invalid", f"{given!r} is not a path: {error}.", "Check its spelling."
        ) from error
