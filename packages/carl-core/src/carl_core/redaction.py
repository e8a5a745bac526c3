"""Keeping secrets out of what a model sees, and out of what is recorded."""

import base64
import json
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "[secret]"
SHORTEST = 6
"""A shorter value would match ordinary text, so it can't be masked."""
SHORTEST_LINE = 16
"""Of a secret with several lines, which a tool may indent or print one at a time."""

CREDENTIAL = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}|xox[abprs]-[\w-]{20,})"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    # Its headers, as in `DEK-Info: AES-128-CBC,...`, hold single dashes.
    r"(?:[\w\s+/=\\:,.]++|-(?!-))*+(?:-----END [A-Z ]{0,32}-----)?"
)
_LABELLED = re.compile(
    r"(?i)(://[^/\s:@]{0,256}:)[^/\s@]{1,256}(?=@)"
    r"|([?&](?:[\w-]{0,32}[_-])?(?:token|key|apikey|secret|password|signature|sig)=)[^&\s\"'\\]+"
    r"|(\bauthorization: {0,4}(?:bearer|basic) )[\w.~+/=-]+"
)
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[_-])(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|private|secret|signing)[_-]?key)$"
)

_spellings: tuple[str, ...] = ()
_lock = threading.RLock()


def is_secret_name(name: str) -> bool:
    """Whether a variable or a key of this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def remember(secret: str) -> None:
    """Mask this value from now on, in this process, also where it is encoded."""
    global _spellings
    if len(secret.strip()) < SHORTEST:
        return
    lines = {line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST_LINE}
    found = {*_encodings(secret), *_encodings(secret.strip()), *lines}
    with _lock:
        if new := {each for each in found if len(each) >= SHORTEST}.difference(_spellings):
            _spellings = tuple(sorted([*_spellings, *new], key=_size, reverse=True))


def remember_environment() -> None:
    for name, value in os.environ.items():
        # A short value is a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=false.
        if len(value) >= 12 and (is_secret_name(name) or name.endswith("_KEY")):
            remember(value)


def longest_spelling() -> int:
    """How far past each end of a slice to look, so that a secret which it cuts is still found."""
    return _size(_spellings[0]) if _spellings else 0


def _size(spelling: str) -> int:
    return len(spelling.encode(errors="replace"))


def _encodings(secret: str) -> Iterator[str]:
    raw = secret.encode(errors="replace")
    yield from (secret, json.dumps(secret)[1:-1], quote(raw), quote(raw, ""), quote_plus(raw))
    yield from (raw.hex(), raw.hex().upper(), json.dumps(secret, ensure_ascii=False)[1:-1])
    # As Python's errors quote it; and in UTF-16, read as if it were UTF-8.
    yield from (repr(secret)[1:-1], repr(raw)[2:-1], "\0".join(secret))
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(raw).decode()
        for shift in range(3):
            # Inside a longer text, only the characters that no neighbouring byte affects.
            whole = encode(bytes(shift) + raw).decode()
            yield whole[math.ceil(shift * 4 / 3) : (shift + len(raw)) * 4 // 3]


def spans(text: str) -> list[tuple[int, int]]:
    """Where secrets are, in order, with those that overlap joined."""
    found = [match.span() for match in CREDENTIAL.finditer(text)]
    found += [(match.end(match.lastindex or 0), match.end()) for match in _LABELLED.finditer(text)]
    for spelling in _spellings:
        at = text.find(spelling)
        while at >= 0:
            found.append((at, end := at + len(spelling)))
            # On to the last that overlaps it, or a run of one letter would match at every place.
            overlapping = text.rfind(spelling, at + 1, end + len(spelling) - 1)
            at = overlapping if overlapping >= 0 else text.find(spelling, end)
    joined: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def mask(text: str) -> str:
    return _masked_start(text, len(text))


def excerpt(text: str, length: int) -> str:
    """The start of a text, for a message. Cut first, part of a secret could no longer be masked."""
    return _masked_start(text, length)


def _masked_start(text: str, length: int) -> str:
    """Secrets are looked for past the cut, or the start of one could be left."""
    parts, done = [], 0
    for start, end in spans(text[: length + max(longest_spelling(), 4096)]):
        if start < length:
            parts += [text[done:start], MASK]
            done = end
    return "".join([*parts, text[done:length]])


def mask_all(value: Any) -> Any:
    """A JSON value with its secrets masked, and nothing else changed."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, Mapping):
        return {mask_all(key): mask_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_all(item) for item in value]
    return value


def redact(value: object, size: int = 8192) -> Any:
    """Any value as JSON for the record: masked, and cut down to about `size` characters."""
    for limits in ((2000, 50, 8), (200, 10, 4), (200, 3, 2), (80, 3, 1)):
        cut = _cut(value, *limits)
        if len(json.dumps(cut)) <= size:
            return cut
    return _cut(value, 80, 0, 0)


def _cut(value: object, length: int, items: int, depth: int) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return value if abs(value) < 1e300 else None
    if isinstance(value, bytes | bytearray):
        return f"[{len(value)} bytes]"
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        text = str(value)
        shown = _masked_start(text, length)
        return shown if len(text) <= length else f"{shown}[… of {len(text)} characters]"
    if not depth:
        return f"[{len(value)} items]"
    if isinstance(value, Mapping):
        kept = {
            _cut(str(key), 200, 0, 0): MASK
            if item and isinstance(item, str) and is_secret_name(str(key))
            else _cut(item, length, items, depth - 1)
            for key, item in islice(value.items(), 64)
        }
        return kept | ({"…": f"[{len(value) - 64} more]"} if len(value) > 64 else {})
    shown_items = [_cut(item, length, items, depth - 1) for item in islice(value, items)]
    return shown_items + [f"[{len(value) - items} more]"] * (len(value) > items)
