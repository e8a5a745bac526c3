"""Which of a project's files are copied, which are only lent to its tests, and which neither."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from carl.agent.files.walking import MARKS_AN_ENVIRONMENT, PASSED_OVER, LeftOut, is_sensitive, some
from carl.handles.processes.sandbox import PACKAGES
from carl.handles.processes.walking import is_private
from carl.runtime.operation import Context, Use
from carl.runtime.project import user_state
from carl.runtime.sentinels.roles import CODE
from carl_core.errors import InputError
from carl_core.paths import real

LARGEST = 1 << 20
LARGEST_CODE = 16 << 20
WEIGHTS = {".safetensors", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".bin"}
DEEPEST = 64
_UNFINISHED = re.compile(r"\..*\.partial")


@dataclass
class Part:
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files to copy."""
    lent: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    """Tests may count on one being there, though it holds nothing to copy."""

    def exceeds(self, files: int, size: int, lent: int) -> bool:
        return len(self.sizes) > files or sum(self.sizes.values()) > size or len(self.lent) > lent


DATA = (1000, 32 << 20, 20)
"""A folder with no code in it, and more files, bytes or large files than this, is lent whole."""
MOST = (20_000, 512 << 20, 1000)


def is_never_copied(name: str) -> bool:
    """By its name alone, or a folder's above it."""
    return any(
        part.casefold() in PASSED_OVER or is_sensitive([part]) or _UNFINISHED.fullmatch(part)
        for part in name.split("/")
    )


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in MARKS_AN_ENVIRONMENT)  # noqa: PTH110


class Survey:
    """It goes by the files themselves, so it is the same with git and without."""

    def __init__(self, context: Context, project: Path) -> None:
        self._context, self._project, self._state = context, project, real(user_state())
        self.left_out = LeftOut()
        whole = self._folder("")
        if whole.exceeds(*MOST):
            raise _too_large(whole)
        self.names, self.lent = sorted(whole.sizes), sorted(whole.lent)
        self.folders = whole.folders

    def _folder(self, above: str) -> Part:
        self._context.poll()
        try:
            entries = sorted(os.scandir(self._project / above), key=lambda entry: entry.name)
        except (PermissionError, FileNotFoundError):
            if not above:
                raise
            self.left_out.add("unreadable", above)
            return Part()
        if above.count("/") >= DEEPEST:
            return Part(lent=[above])
        part = Part(folders=[above])
        for entry in entries:
            self._add(part, entry, f"{above}/{entry.name}".lstrip("/"))
        is_data = above and part.exceeds(*DATA) and not any(map(_is_code, part.sizes))
        return Part(lent=[above]) if is_data else part

    def _add(self, part: Part, entry: os.DirEntry[str], name: str) -> None:
        excludes, is_folder = self._context.excludes, entry.is_dir(follow_symlinks=False)
        if is_private(entry):
            self.left_out.add("sensitive, or not ordinary files", name)
        elif excludes and not is_folder and excludes(Use("read", Path(entry.path))):
            self.left_out.add("withheld by the policy")
        elif (is_folder or entry.is_symlink()) and _holds_packages(Path(entry)):
            part.lent.append(name)
        elif entry.is_symlink():
            part.lent += [name] * (not is_never_copied(entry.name))
        elif is_never_copied(entry.name) or (is_folder and Path(entry.path) == self._state):
            return
        elif is_folder:
            inner = self._folder(name)
            part.sizes |= inner.sizes
            part.lent += inner.lent
            part.folders += inner.folders
        else:
            self._add_file(part, entry, name)

    def _add_file(self, part: Part, entry: os.DirEntry[str], name: str) -> None:
        try:
            size = entry.stat(follow_symlinks=False).st_size
        except FileNotFoundError:
            return  # Deleted since it was listed.
        is_large = size > (LARGEST_CODE if _is_code(name) else LARGEST)
        if is_large or os.path.splitext(name)[1] in WEIGHTS:  # noqa: PTH122 - for every file
            part.lent.append(name)
        else:
            part.sizes[name] = size


def _holds_packages(folder: Path) -> bool:
    return folder.name in PACKAGES or is_environment(folder)


def _is_code(name: str) -> bool:
    return os.path.splitext(name)[1] in CODE  # noqa: PTH122


def _too_large(whole: Part) -> InputError:
    tops = Counter(name.partition("/")[0] for name in [*whole.sizes, *whole.lent])
    files, size, lent = MOST
    return InputError(
        "carl.code.too_large",
        f"A copy may have {files:,} files and {size >> 20} MB, beside {lent:,} large files or "
        f"links. This project has more, most of it in {some([n for n, _ in tops.most_common(3)])}.",
        "Keep data in folders that hold no code: they aren't copied, and tests still see them.",
    )
