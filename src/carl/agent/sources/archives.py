"""A repository's tarball, read as it arrives. Nothing is unpacked to disk."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any, cast

from carl.agent.files.walking import PASSED_OVER, is_sensitive
from carl.agent.sources.passages import Gathering
from carl_core.errors import CarlError

MOST_UNPACKED = 1 << 30
MOST_ENTRIES = 100_000
LONGEST_HEADER = 64 * 1024
LONGEST_NAME = 500


class _Enough(Exception):
    """What has been read is kept."""


class _Arriving:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, bytearray()

    def read(self, size: int) -> bytes:
        while len(self._rest) < size and (chunk := next(filter(None, self._chunks), b"")):
            self._rest += chunk
        given = bytes(self._rest[:size])
        del self._rest[:size]
        return given


class _Unpacked:
    def __init__(self, chunks: Iterator[bytes], gathering: Gathering) -> None:
        self._file = gzip.GzipFile(fileobj=cast(Any, _Arriving(chunks)), mode="rb")
        self._gathering, self._size = gathering, 0
        self.next_header = 0

    def read(self, size: int) -> bytes:
        # `tarfile` holds a header in memory whole, however long it claims to be.
        if self._size > self.next_header + LONGEST_HEADER:
            raise tarfile.TarError("an entry's header has no end")
        if self._size > MOST_UNPACKED:
            self._gathering.stop(f"Only the archive's first {MOST_UNPACKED >> 20:,} MB were read.")
            raise _Enough
        if self._gathering.is_late():
            raise _Enough
        data = self._file.read(size)
        self._size += len(data)
        return data


def gather(chunks: Iterator[bytes], within: Sequence[str], gathering: Gathering) -> None:
    stream = _Unpacked(chunks, gathering)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|") as archive:
            for _ in range(MOST_ENTRIES):
                if (member := archive.next()) is None:
                    # To its end, where gzip's checksum is.
                    while stream.read(1 << 16):
                        stream.next_header += 1 << 16
                    return
                stream.next_header = archive.offset
                cast(Any, archive).members.clear()
                _offer(archive, member, within, gathering)
        gathering.stop(f"Only the archive's first {MOST_ENTRIES:,} entries were read.")
    except _Enough:
        return
    except (
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        RecursionError,
    ) as error:
        raise CarlError(
            "carl.context.bad_archive",
            f"The repository's archive is damaged or cut short: {error}.",
            "Try again, or clone it and ingest the folder.",
        ) from error


def _offer(
    archive: tarfile.TarFile, member: tarfile.TarInfo, within: Sequence[str], gathering: Gathering
) -> None:
    # GitHub puts everything in one folder, named for the commit.
    top, *parts = member.name.split("/")
    name, leave = "/".join(parts), gathering.left_out.add
    if member.isdir() or PASSED_OVER.intersection(parts) or parts[: len(within)] != [*within]:
        return
    is_plain = name.isprintable() and len(name) <= LONGEST_NAME
    if not (parts and is_plain) or {"", ".", ".."} & {top, *parts}:
        leave("oddly named")
    elif not member.isreg():
        leave("links or devices", name)
    elif is_sensitive(parts):
        leave("sensitive", name)
    else:
        gathering.offer(name, member.size, partial(_content, archive, member), name)


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return cast(IO[bytes], archive.extractfile(member)).read()
