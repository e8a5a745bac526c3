"""Changing a file, all or nothing."""

import io
import os
import stat
from pathlib import Path
from typing import Any

from carl.agent.files import replacing
from carl.agent.files.confinement import blaming_links, must_not_be_folder, opened, shown
from carl.agent.files.decoding import NOT_TEXT, SAMPLE, Encoding, Text, encoding_of
from carl.handles.data.safe_files import write_out
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError
from carl_core.redaction import MASK

LARGEST_EDIT = 16 << 20


def edited(context: Context, path: Path, old: str, new: str) -> dict[str, Any]:
    if not old:
        hint = "Give text from the file. `file write` makes a new one."
        raise InputError("carl.usage.invalid", "`old` is empty.", hint)
    if old == new:
        hint = "Put the changed text in `new`."
        raise InputError("carl.usage.invalid", "`old` and `new` are the same.", hint)
    name = shown(context, path)
    with opened(context, path) as file:
        status, data = os.fstat(file.fileno()), file.read(LARGEST_EDIT + 1)
    encoding = encoding_of(data[:SAMPLE], name)
    before = _decoded(data, encoding, name)
    after = replacing.replaced(before, old, new, name)
    _encoded(new, encoding, name, "strict")
    data = encoding.mark + _encoded(after, encoding, name, encoding.errors)
    changes = replacing.diff(before, after)
    with blaming_links(context, path):
        if _version(path.lstat()) != _version(status):
            message = f"{name} was changed by something else just now, so it was left alone."
            raise CarlError("carl.file.changed", message, "Read it again, then edit it.")
    return _saved(context, path, data, force=True) | {"diff": changes}


def written(context: Context, path: Path, text: str, *, force: bool) -> dict[str, Any]:
    name = shown(context, path)
    data = _encoded(text, Encoding("utf-8"), name, "strict")
    must_not_be_folder(context, path)
    if there := os.path.lexists(path):
        if not force:
            hint = "Change it with `file edit`, or pass `force` to replace it."
            raise InputError("carl.file.exists", f"{name} already exists.", hint)
        if MASK in text and _holds_secret(context, path):
            raise replacing.would_lose_secret(name)
    return _saved(context, path, data, force=force) | {"replaced": there}


def _holds_secret(context: Context, path: Path) -> bool:
    with opened(context, path) as file:
        try:
            blocks = Text(file, path.name).blocks()
        except InputError as error:
            if error.code != NOT_TEXT:
                raise
            return False
        return any(each.masked().count(MASK) > each.text.count(MASK) for each in blocks)


def _saved(context: Context, path: Path, data: bytes, *, force: bool) -> dict[str, Any]:
    with blaming_links(context, path):
        # A rename would replace it all the same.
        if os.path.lexists(path) and not path.lstat().st_mode & stat.S_IWUSR:
            message = f"{shown(context, path)} is read-only."
            raise InputError("carl.file.read_only", message, "The person can run chmod u+w on it.")
        return {"file": str(path), "size": write_out(io.BytesIO(data), path, 0o666, force=force)}


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _decoded(data: bytes, encoding: Encoding, name: str) -> str:
    if len(data) > LARGEST_EDIT:
        message = f"{name} is over {LARGEST_EDIT >> 20} MB, which is too large to edit."
        raise InputError("carl.file.too_large", message, "`data curate` changes a dataset's rows.")
    try:
        return data[len(encoding.mark) :].decode(encoding.name, encoding.errors)
    except UnicodeError as error:
        message = f"{name} starts as {encoding.name.upper()}, and is damaged: {error}."
        raise InputError("carl.file.encoding", message, "Save it as UTF-8.") from error


def _encoded(text: str, encoding: Encoding, name: str, errors: str) -> bytes:
    try:
        return text.encode(encoding.name, errors)
    except UnicodeEncodeError as error:
        raise InputError(
            "carl.file.encoding",
            f"{name} is in {encoding.name.upper()}, which has no {text[error.start]!a}.",
            "Leave that character out.",
        ) from error
