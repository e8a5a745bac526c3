"""gzip, a piece at a time."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from carl_core.errors import InputError

_GZIP_FRAME = 16 + zlib.MAX_WBITS


def deflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """With no name or time in the header, so the same bytes give the same digest."""
    packer = zlib.compressobj(wbits=_GZIP_FRAME)
    yield from map(packer.compress, chunks)
    yield packer.flush()


def inflated(file: BinaryIO, max_bytes: int) -> Iterator[bytes]:
    size = 0
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
            while chunk := unpacked.read(1 << 20):
                if (size := size + len(chunk)) > max_bytes:
                    raise InputError(
                        "carl.handle.too_large",
                        f"It unpacks to more than the limit of {max_bytes} bytes.",
                        "If you expect that much, raise --max-bytes.",
                    )
                yield chunk
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        # Not the library's own words, which quote the first bytes.
        raise not_gzip("is cut short" if isinstance(error, EOFError) else "is damaged") from None


def not_gzip(fault: str) -> InputError:
    return InputError(
        "carl.handle.not_gzip", f"The data {fault}, so it can't be unpacked.", "Check its source."
    )
