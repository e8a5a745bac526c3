"""The files that hold house rules, and their text."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path

from carl.handles.data.safe_files import open_regular
from carl.runtime.access.places import Places
from carl.runtime.project import user_state
from carl_core.errors import InputError
from carl_core.paths import real

NAMES = ("CLAUDE.md", "AGENTS.md")
LARGEST = 256 * 1024
_IMPORT = re.compile(r"^ *@(\./)?(CLAUDE|AGENTS)\.md *$", re.MULTILINE)
_WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True)
class Content:
    text: str
    """With its byte-order mark and line endings, and odd bytes escaped: it encodes as it was."""
    encoding: str = "utf-8"
    whole: bool = True

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, "surrogateescape")

    @property
    def odd_line(self) -> int | None:
        found = re.search("[\udc80-\udcff]", self.text)
        return self.text.count("\n", 0, found.start()) + 1 if found else None

    @property
    def plain(self) -> str:
        """The other file is read anyway, so a line that imports it says nothing."""
        text = re.sub("[\udc80-\udcff]", "\ufffd", self.text.replace("\ufeff", ""))
        return _IMPORT.sub("", re.sub(r"\r\n?", "\n", text))


def users_file() -> Path:
    return user_state() / "rules.md"


def present(project: Path) -> list[Path]:
    return [project / name for name in NAMES if os.path.lexists(project / name)]


def followed(file: Path, project: Path | None) -> Path:
    """With no project, the file is the user's own, and may be a link to anywhere."""
    if project and file.is_symlink() and Places(real(project)).of(file) != "rules":
        raise InputError(
            "carl.rules.link",
            f"{file} is a link out of the project or to a guarded file, and isn't followed.",
            "Put the rules in the file itself.",
        )
    return real(file)


def read(file: Path) -> Content:
    """`file` has had its links followed."""
    with open_regular(file) as opened:
        data = opened.read(LARGEST + 1)
    encoding, whole = _WIDE.get(data[:2], "utf-8"), len(data) <= LARGEST
    try:
        text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(data, whole)
    except UnicodeError as error:
        raise not_utf8(f"{file} is not readable text") from error
    if "\0" in text:
        raise not_utf8(f"{file} is not UTF-8 text: it holds zero bytes")
    return Content(text, encoding, whole)


def not_utf8(fault: str) -> InputError:
    return InputError("carl.rules.encoding", f"{fault}.", "Save it as UTF-8.")
