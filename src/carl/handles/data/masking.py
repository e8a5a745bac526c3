"""What an agent may see of some bytes. A secret is found whole, however the bytes are cut."""

import io
from pathlib import Path

from carl.handles.data.content import LONGEST_READ, Content
from carl.handles.data.packing import inflated
from carl.handles.data.safe_files import open_regular
from carl_core import redaction
from carl_core.errors import CarlError, Refused

MARGIN = 32 * 1024
"""For a credential that is known by its look alone. The longest private keys are about 13 KB."""
LAYERS = 4


def masked(content: Content, start: int, end: int) -> tuple[bytes, int]:
    """The range, and how many secrets in it, or partly in it, were replaced."""
    margin = max(MARGIN, redaction.longest_spelling())
    first = max(start - margin, 0)
    around = content.read(first, end + margin)
    done, end = start - first, end - first
    parts: list[bytes] = []
    for begins, ends in _spans(around):
        if max(begins, done) < min(ends, end):
            parts += [around[done:begins], redaction.MASK.encode()]
            done = ends
    return b"".join([*parts, around[done:end]]), len(parts) // 2


def refuse_packed_secrets(content: Content) -> None:
    """Compressed bytes can't be masked, so they are shown only if what they hold needs no mask."""
    if content.is_gzip and not is_clean_inside(content):
        raise Refused(
            "carl.handle.may_hold_secret",
            "These bytes are compressed, and they hold a secret or can't be checked for one.",
            f"Read the handle that `carl handle gunzip {content.handle.ref}` gives.",
        )


def refuse_mask_over_secret(content: Content, path: Path) -> None:
    """Writing back what it read, an agent would put the mask in a secret's place."""
    mask = redaction.MASK.encode()
    if not (masks := content.read(0, LONGEST_READ).count(mask)) or not path.is_file():
        return
    with open_regular(path) as file:
        before = file.read(LONGEST_READ)
    if masks > before.count(mask) and _spans(before):
        raise Refused(
            "carl.handle.would_lose_secret",
            f"{path} holds a secret, and the new text has {redaction.MASK}, which is only a mask.",
            "Change the other lines in place with a command, or ask the person to make the edit.",
        )


def is_clean_inside(content: Content) -> bool:
    if content.size > LONGEST_READ:
        return False
    data = content.read(0, content.size)
    for _ in range(LAYERS):
        try:
            data = b"".join(inflated(io.BytesIO(data), LONGEST_READ))
        except CarlError:
            return False
        if _spans(data):
            return False
        if not data.startswith(b"\x1f\x8b"):
            return True
    return False


def _spans(data: bytes) -> list[tuple[int, int]]:
    text = data.decode(errors="surrogateescape")
    offsets, characters, size = [], 0, 0
    for edge in (edge for span in redaction.spans(text) for edge in span):
        size += len(text[characters:edge].encode(errors="surrogateescape"))
        characters = edge
        offsets.append(size)
    return list(zip(offsets[::2], offsets[1::2], strict=True))
