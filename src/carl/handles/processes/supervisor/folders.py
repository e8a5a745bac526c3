"""The folders that last only as long as the process."""

import fcntl
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def bytes_used(folder: str, pids: Iterable[int]) -> int:
    total, waiting = sum(_unlinked(folder, pids).values()), [folder]
    while waiting:
        # The process is changing the folder while it is measured.
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    # An empty file costs something too.
                    total += max(entry.stat(follow_symlinks=False).st_blocks * 512, 512)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return total


def _unlinked(folder: str, pids: Iterable[int]) -> dict[int, int]:
    """Sizes by inode of the files with no name that they hold open on that disk. Linux only."""
    sizes = {}
    for pid in pids:
        # A process may end, or close a file, while it is looked at.
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            disk = Path(folder).stat().st_dev
            for descriptor in descriptors:
                with suppress(OSError):
                    found = descriptor.stat()
                    if not found.st_nlink and found.st_dev == disk:
                        sizes[found.st_ino] = found.st_blocks * 512
    return sizes


def remove(folder: str) -> None:
    """Unlike shutil.rmtree, at any depth and whatever modes were left."""
    plain = {"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"}
    if subprocess.call(["rm", "-rf", folder], env=plain, stderr=subprocess.DEVNULL):
        subprocess.call(["chmod", "-R", "u+rwx", folder], env=plain)
        subprocess.check_call(["rm", "-rf", folder], env=plain)


@contextmanager
def placeholder(folder: Path) -> Iterator[None]:
    """An empty folder to mount over, marked as ours by the sticky bit. Its last user removes it."""
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(folder.stat().st_mode | stat.S_ISVTX)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISDIR(mode) and mode & stat.S_ISVTX:
                if any(folder.iterdir()):
                    folder.chmod(mode & ~stat.S_ISVTX)
                else:
                    folder.rmdir()
        os.close(descriptor)
