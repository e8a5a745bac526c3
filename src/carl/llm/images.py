"""Images in a conversation: what one is, what it costs, and which are still sent."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from carl.llm.types import Image, Message

LARGEST, WIDEST = 3_750_000, 8000
"""In bytes, which are 5 MB as base64, and in pixels. Anthropic takes no more."""
FEWEST_SENT, DROPPED_AT_ONCE = 3, 4
OLD = "is no longer shown, as newer ones have followed"
UNSEEN = "can't be shown to you, so don't guess at it: use a tool that gives text"
NOT_KEPT = "was shown here, and is not kept"


def measured(data: bytes) -> tuple[str, int, int]:
    """Its media type, width and height, whatever it was said to be. Raises ValueError."""
    if len(data) > LARGEST:
        raise ValueError(f"it has {len(data)} bytes, and the most is {LARGEST}")
    try:
        kind, width, height = _header(data)
    except (struct.error, IndexError) as error:
        raise ValueError("it is cut off") from error
    if not (0 < width <= WIDEST and 0 < height <= WIDEST):
        raise ValueError(f"it is {width} by {height} pixels, and a side has 1 to {WIDEST}")
    return f"image/{kind}", width, height


def _header(data: bytes) -> tuple[str, int, int]:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        kind, (width, height) = "png", struct.unpack_from(">II", data, 16)
    elif data.startswith((b"GIF87a", b"GIF89a")):
        kind, (width, height) = "gif", struct.unpack_from("<HH", data, 6)
    elif data.startswith(b"\xff\xd8"):
        kind, (width, height) = "jpeg", _of_jpeg(data)
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        kind, (width, height) = "webp", _of_webp(data)
    else:
        raise ValueError("it is not a PNG, JPEG, GIF or WebP")
    return kind, width, height


def _of_jpeg(data: bytes) -> tuple[int, int]:
    at = 2
    # C0 to CF start a frame, but for the three that hold tables.
    while (marker := data[at + 1]) >> 4 != 0xC or marker in (0xC4, 0xC8, 0xCC):
        at += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", data, at + 2)[0]
    height, width = struct.unpack_from(">HH", data, at + 5)
    return width, height


def _of_webp(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        wide, high = struct.unpack_from("3s3s", data, 24)
        return int.from_bytes(wide, "little") + 1, int.from_bytes(high, "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def usual_tokens(image: Image) -> int:
    """Claude's rate. Providers scale a large image down."""
    return min(image.width * image.height // 750, 4800) + 85


def most_tokens(image: Image) -> int:
    """Above OpenAI's rates for tiles and for patches, and so above Claude's."""
    return min(image.width * image.height, 4096 * 4096) // 400 + 1500


def surcharge(model: str, messages: Sequence[Message]) -> int:
    """gpt-4o-mini counts up to this many tokens for an image, far more than any other."""
    return 48_169 * count(messages) if "gpt-4o-mini" in model else 0


def count(messages: Sequence[Message]) -> int:
    return sum(len(each.images) for each in messages)


def in_words(message: Message, why: str, first: int | None = None) -> Message:
    """With a sentence in place of each image, or of the first few."""
    if not (gone := message.images[:first]):
        return message
    said = "".join(f"\n\n[An image of {it.width} by {it.height} pixels {why}.]" for it in gone)
    return replace(message, text=message.text + said, images=message.images[len(gone) :])


def latest(messages: Sequence[Message]) -> list[Message]:
    """Old images go several at a time, since each change has all that follows it cached anew."""
    surplus = max(count(messages) - FEWEST_SENT, 0) // DROPPED_AT_ONCE * DROPPED_AT_ONCE
    kept = []
    for message in messages:
        kept.append(in_words(message, OLD, surplus))
        surplus = max(surplus - len(message.images), 0)
    return kept


def sendable(messages: Sequence[Message], *, seen: bool) -> list[Message]:
    """`seen` is whether the model takes images. One replayed from a record has no bytes."""
    return [
        each
        if seen and all(it.base64 for it in each.images)
        else in_words(each, NOT_KEPT if seen else UNSEEN)
        for each in messages
    ]
