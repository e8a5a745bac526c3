"""A file as bytes, as text and as lines, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from carl.data.readers.records import MAX_ROW_BYTES, too_long, unreadable

_UNDECODED = re.compile("[\udc80-\udcff]")
_SAVE_AS_UTF8 = "Save it as UTF-8. In a spreadsheet, that is 'CSV UTF-8'."


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(b"\x1f\x8b")
            with gzip.GzipFile(fileobj=raw) if packed else raw as file:
                yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise unreadable(
            f"{name} is damaged or cut short: {error}.", "Copy or download it again."
        ) from error
    except UnicodeError as error:
        raise unreadable(f"{name} is not UTF-8 text ({error}).", _SAVE_AS_UTF8) from error
    except OSError as error:
        raise unreadable(f"Can't read {name}: {error.strerror}.", "Check the path.") from error


def open_text(raw: BinaryIO, name: str) -> TextIO:
    wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    raw.seek(0)
    # Bytes that aren't UTF-8 come through marked, so that `checked` can name their line.
    file = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape", newline="")
    opening = file.read(64)
    file.seek(0)
    if opening.count("\0") > len(opening) // 4:
        raise unreadable(f"{name} is not UTF-8 text: it is full of zero bytes.", _SAVE_AS_UTF8)
    if opening.startswith("version https://git-lfs"):
        raise unreadable(f"{name} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
    return file


def checked(text: str, name: str, line: int) -> str:
    """`text` starts on `line`."""
    if not text.isascii() and (found := _UNDECODED.search(text)):
        line += text.count("\n", 0, found.start())
        raise unreadable(
            f"{name}, line {line}: the byte 0x{ord(found[0]) & 0xFF:x} is not UTF-8 text. "
            "The file has another encoding, such as Windows-1252.",
            _SAVE_AS_UTF8,
        )
    return text


def lines(file: TextIO, name: str) -> Iterator[str]:
    """From the start of the file."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_long(name, number)
        # Files that were joined end to end keep their byte-order marks.
        yield checked(line, name, number).removeprefix("\ufeff")
