"""Work on a folder that only one process may do at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from carl_core.errors import CarlError
from carl_core.files import locked


@contextmanager
def alone(folder: Path, busy: CarlError) -> Iterator[None]:
    """It doesn't wait: `busy` is raised if another process holds the folder."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder, wait=False))
        except BlockingIOError as error:
            raise busy from error
        yield
