"""Where an export goes. Only an earlier export is ever replaced."""

import json
from pathlib import Path

from carl.runtime.models import EXPORT_RECORD
from carl_core.errors import InputError

RECORD = EXPORT_RECORD
FORMAT = 1


def check(folder: Path, cwd: Path, *, overwrite: bool) -> None:
    if folder == cwd.resolve():
        raise _taken("An export is a folder of its own, so it can't be the current one.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise _taken(f"{folder} is a file.")
    present = {entry.relative_to(folder).as_posix() for entry in folder.rglob("*")}
    exported = _exported(folder)
    if strays := sorted(present - exported - {str(Path(name).parent) for name in exported}):
        raise _taken(f"{folder} holds {strays[0]}, which isn't part of an earlier export.")
    if present and not overwrite:
        raise _taken(f"{folder} holds an earlier export.", " Or replace it with --overwrite.")


def _exported(folder: Path) -> set[str]:
    try:
        return {RECORD, *json.loads((folder / RECORD).read_text(encoding="utf-8"))["files"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        # With no record to go by, every file counts as the user's.
        return set()


def _taken(message: str, more: str = "") -> InputError:
    return InputError("carl.export.exists", message, f"Name a new folder with --output.{more}")
