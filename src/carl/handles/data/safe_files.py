"""Opening and writing the very path that the policy was asked about."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from carl_core.errors import CarlError, InputError
from carl_core.paths import real

# O_PATH needs no right to list the folder.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def real_path(cwd: Path, given: str) -> Path:
    try:
        return real(cwd / Path(given).expanduser())
    except (ValueError, RuntimeError) as error:
        raise InputError(
            "carl.usage.invalid", f"{given!r} is not a path: {error}.", "Check its spelling."
        ) from error


def open_regular(path: Path) -> BinaryIO:
    """`path` has been resolved, so a link in it now was put there since, and isn't followed."""
    try:
        with open_folder_of(path) as folder:
            # Looked at first, since merely opening a device can set it going.
            _must_be_regular(path, os.lstat(path.name or ".", dir_fd=folder))
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(path.name, flags, dir_fd=folder)
    except OSError as error:
        raise InputError(
            "carl.handle.unreadable",
            f"Can't read {path}: {error.strerror}.",
            "Check the path and its permissions.",
        ) from error
    try:
        _must_be_regular(path, os.fstat(descriptor))
    except CarlError:
        os.close(descriptor)
        raise
    return os.fdopen(descriptor, "rb")


def write_out(source: BinaryIO, path: Path, mode: int, *, force: bool) -> int:
    """All or nothing. Returns the size."""
    scratch = f".carl-{os.urandom(8).hex()}.partial"
    try:
        with open_folder_of(path, make=True) as folder:
            there = _what_is_there(path, folder, force)
            descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    if there:
                        os.fchmod(descriptor, there.st_mode & 0o777)
                    shutil.copyfileobj(source, file, 1 << 20)
                    file.flush()
                    os.fsync(descriptor)
                    size = file.tell()
                _publish(scratch, path.name, folder, force)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(scratch, dir_fd=folder)
    except FileExistsError as error:
        raise InputError(
            "carl.handle.exists", f"{path} already exists.", "Choose another name, or pass --force."
        ) from error
    except OSError as error:
        raise CarlError(
            "carl.io.failed",
            f"Can't write {path}: {error.strerror}.",
            "Check the path, its permissions and the free disk space.",
        ) from error
    return size


def _what_is_there(path: Path, folder: int, force: bool) -> os.stat_result | None:
    try:
        there = os.lstat(path.name or ".", dir_fd=folder)
    except FileNotFoundError:
        return None
    _must_be_regular(path, there)
    if not force:
        raise FileExistsError
    return there


def _publish(scratch: str, name: str, folder: int, force: bool) -> None:
    if not force:
        try:
            # Unlike a rename, a link never replaces a file that has appeared meanwhile.
            os.link(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)
            return
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
        # This file system has no links, so claim the name first.
        os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
    os.replace(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)


@contextmanager
def open_folder_of(path: Path, *, make: bool = False) -> Iterator[int]:
    folder = os.open("/", _FOLDER)
    try:
        for part in path.parent.parts[1:]:
            if make and not os.access(part, os.F_OK, dir_fd=folder):
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
            above, folder = folder, os.open(part, _FOLDER, dir_fd=folder)
            os.close(above)
        yield folder
    finally:
        os.close(folder)


def _must_be_regular(path: Path, found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode):
        kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFLNK: "a link"}
        raise InputError(
            "carl.handle.not_a_file",
            f"{path} is {kinds.get(stat.S_IFMT(found.st_mode), 'a device or a socket')}.",
            "A handle reads and writes ordinary files only.",
        )
