"""Where a report goes. Unasked, it replaces only an untouched report of the same run."""

import hashlib
import os
from pathlib import Path

from carl_core.errors import InputError
from carl_core.files import locked, write_text
from carl_core.paths import real

FORMAT = 1
PAGES = (".html", ".htm")
_OPENING = b"<!-- CARL report "


def path_for(output: str | None, run_id: str, cwd: Path) -> Path:
    """With links followed, so that what the gate allows is what is written."""
    path = cwd / Path(output or ".").expanduser()
    if path.is_dir() or (output or "").endswith("/"):
        path /= f"report-{run_id}.html"
    return real(path)


def write(path: Path, page: str, run_id: str, *, overwrite: bool) -> bool:
    """Returns whether it took the place of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        if (taken := os.path.lexists(path)) and not _is_untouched(path, run_id):
            replaceable = path.is_file() and path.suffix.lower() in PAGES
            if not (overwrite and replaceable):
                raise InputError(
                    "carl.report.exists",
                    f"{path} exists, and is not this run's report as CARL wrote it.",
                    "Name another file with --output."
                    + " Or replace it with --overwrite." * replaceable,
                )
        write_text(path, page + _seal(page.encode(), run_id).decode())
    return taken


def _seal(page: bytes, run_id: str) -> bytes:
    digest = hashlib.sha256(os.fsencode(run_id) + page).hexdigest()
    return _OPENING + f"format {FORMAT} {digest} -->\n".encode()


def _is_untouched(path: Path, run_id: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # The end first, since it may be a file of any size.
        file.seek(max(0, path.stat().st_size - len(_seal(b"", run_id))))
        if not (seal := file.read()).startswith(_OPENING):
            return False
    return seal == _seal(path.read_bytes().removesuffix(seal), run_id)
