"""Keeping secrets out of what a model sees, and out of what is recorded."""

import base64
import json
import math
import os
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any
from urllib.parse import quote, quote_plus

from carl_core.secret_names import is_reference, is_secret_name, spans_in_line, start_in_word

MASK = "[secret]"
SHORTEST = 6
"""A shorter value would match ordinary text, so it can't be masked."""
SHORTEST_LINE = 16
"""Of a secret with several lines, which a tool may indent or print one at a time."""
END = 20
"""This much of either end of a key gives it away, where a library has shortened it."""

CREDENTIAL = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}|xox[abprs]-[\w-]{20,}|carl_camp_[\w-]{40,})"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?=(?:\s|\\+[nr])*+[A-Za-z0-9])"
    # Its headers, as in `DEK-Info: AES-128-CBC,...`, hold single dashes.
    r"(?:[\w\s+/=\\:,.]++|-(?!-))*+(?:-----END [A-Z ]{0,32}-----)?"
)
_NO_PLACEHOLDER = (
    r"(?![$#]?\{[^}\n]{0,200}\}|\$\(|\$[a-z_]\w{0,63}(?![^\s\"'`\\@&;,)#/])"
    r"|%(?:\(\w{1,64}\))?[srv]|%[a-z_]{3}\w{0,61}%|<[^<>\n]{1,64}>|['`])"
)
"""Source code has {name}, ${NAME}, $NAME, %s, %NAME% or <name> where the secret will go."""
_LABELLED = re.compile(
    r"(?i)(://(?:\{[^{}\s]{0,64}\}|[^/\s:@]){0,256}+:)" + _NO_PLACEHOLDER + r"[^/\s@\"]{1,256}(?=@)"
    r"|([?&](?:[\w-]{0,32}[_-])?(?:token|key|apikey|secret|password|signature|sig)=)"
    + _NO_PLACEHOLDER
    + r"[^&\s\"'\\]+|(\bauthorization: {0,4}(?:bearer|basic) )[\w.~+/=-]+"
)
_KEY_CHARACTERS = re.compile(r"[\w+/=.~-]*")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[mK]")
_INVISIBLE = "\ufeff\u200b"

_spellings: tuple[str, ...] = ()
_keys: frozenset[str] = frozenset()
"""The secrets that are also known by either end."""
_numbers: frozenset[float] = frozenset()
_lock = threading.RLock()


def remember(secret: str) -> None:
    """Mask this value from now on, in this process, also where it is encoded."""
    global _spellings, _keys, _numbers
    bare = secret.strip().strip(_INVISIBLE).strip()
    if len(secret.strip()) < SHORTEST:
        return
    lines = {line for line in map(str.strip, bare.splitlines()) if len(line) >= SHORTEST_LINE}
    found = {*encodings(secret), *encodings(bare), *lines}
    found.update(spelling for each in {bare, *lines} for spelling in _misread(each))
    with _lock:
        if new := {each for each in found if len(each) >= SHORTEST}.difference(_spellings):
            _spellings = tuple(sorted([*_spellings, *new], key=_size, reverse=True))
        # A path or a URL starts and ends as much ordinary text does.
        if len(bare) > END and _KEY_CHARACTERS.fullmatch(bare) and bare[0] not in "/~.":
            _keys |= {bare}
        if re.fullmatch(r"0{0,99}[1-9][0-9]{5,99}", bare):
            _numbers |= {int(bare), float(bare)}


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


def encodings(secret: str) -> Iterator[str]:
    raw = secret.encode(errors="replace")
    yield from (secret, json.dumps(secret)[1:-1], quote(raw), quote(raw, ""), quote_plus(raw))
    yield from (raw.hex(), raw.hex().upper(), json.dumps(secret, ensure_ascii=False)[1:-1])
    # As Python's errors quote it.
    yield from (repr(secret)[1:-1], repr(raw)[2:-1])
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(raw).decode()
        for shift in range(3):
            # Inside a longer text, only the characters that no neighbouring byte affects.
            whole = encode(bytes(shift) + raw).decode()
            yield whole[math.ceil(shift * 4 / 3) : (shift + len(raw)) * 4 // 3]


def _misread(secret: str) -> Iterator[str]:
    """Written in one encoding, and read in another."""
    yield secret.encode(errors="replace").decode("cp1252", "replace")
    for encoding in ("utf-16-le", "utf-16-be", "cp1252"):
        with suppress(UnicodeEncodeError):
            raw = secret.encode(encoding).strip(b"\0")
            yield from (raw.decode(errors="surrogateescape"), raw.decode(errors="replace"))


def spans(text: str) -> list[tuple[int, int]]:
    """Where secrets are, in order, with those that overlap joined."""
    return _joined([*_found(text), *_found_between_colours(text)])


def _found_between_colours(text: str) -> Iterator[tuple[int, int]]:
    """`grep --color` puts escapes around a match, which may be part of a secret."""
    if "\x1b" not in text:
        return
    pieces = _COLOUR.split(text)
    ends = [*accumulate(map(len, pieces))]
    skipped = [0, *accumulate(map(len, _COLOUR.findall(text)))]
    for start, end in _found("".join(pieces)):
        yield start + skipped[bisect_right(ends, start)], end + skipped[bisect_left(ends, end)]


def _ends_of(key: str, text: str) -> Iterator[tuple[int, int]]:
    """With the rest of the word, matching or not, or a mask would confirm guesses one by one."""
    at = 0
    while (start := text.find(key[:END], at)) >= 0:
        yield start, (at := start + _word_length(text[start : start + len(key)]))
    at = len(text)
    while (start := text.rfind(key[-END:], 0, at)) >= 0:
        end = start + END
        yield (at := end - _word_length(text[max(end - len(key), 0) : end][::-1])), end


def _word_length(text: str) -> int:
    return found.end() if (found := _KEY_CHARACTERS.match(text)) else 0


def _found(text: str) -> list[tuple[int, int]]:
    found = [match.span() for match in CREDENTIAL.finditer(text)]
    found += [(match.end(match.lastindex or 0), match.end()) for match in _LABELLED.finditer(text)]
    for spelling in _spellings:
        at = text.find(spelling)
        while at >= 0:
            found.append((at, end := at + len(spelling)))
            # On to the last that overlaps it, or a run of one letter would match at every place.
            overlapping = text.rfind(spelling, at + 1, end + len(spelling) - 1)
            at = overlapping if overlapping >= 0 else text.find(spelling, end)
    return found + [span for key in _keys for span in _ends_of(key, text)]


def _joined(found: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def mask(text: str) -> str:
    return _masked_start(text, len(text))


def mask_by_name(text: str) -> str:
    """For text that leaves for good: a value whose name says that it is a secret goes too."""
    return _masked_start(text, len(text), by_name=True)


def excerpt(text: str, length: int) -> str:
    """The start of a text, for a message. Cut first, part of a secret could no longer be masked."""
    return _masked_start(text, length)


def _masked_start(text: str, length: int, *, by_name: bool = False) -> str:
    """Secrets are looked for past the cut, or the start of one could be left."""
    parts, done, near = [], 0, text[: length + max(longest_spelling(), 4096)]
    for start, end in _joined([*spans(near), *(spans_in_line(near) if by_name else ())]):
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
    return MASK if isinstance(value, int | float) and abs(value) in _numbers else value


def redact(value: object, size: int = 8192) -> Any:
    """Any value as JSON for the record: masked, and cut down to about `size` characters.

    A record can't be scrubbed later, so a value whose name says that it is a secret goes too.
    """
    for limits in ((2000, 50, 8), (200, 10, 4), (200, 3, 2), (80, 3, 1)):
        cut = _cut(value, *limits)
        if len(json.dumps(cut)) <= size:
            return cut
    return _cut(value, 80, 0, 0)


def _cut(value: object, length: int, items: int, depth: int) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return mask_all(value) if abs(value) < 1e300 else None
    if isinstance(value, bytes | bytearray):
        return f"[{len(value)} bytes]"
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        text = str(value)
        shown = _masked_start(text, length, by_name=True)
        return shown if len(text) <= length else f"{shown}[… of {len(text)} characters]"
    if not depth:
        return f"[{len(value)} items]"
    if isinstance(value, Mapping):
        kept = {
            _cut(str(key), 200, 0, 0): _cut_entry(str(key), item, length, items, depth - 1)
            for key, item in islice(value.items(), 64)
        }
        return kept | ({"…": f"[{len(value) - 64} more]"} if len(value) > 64 else {})
    return _cut_words(value, length, items, depth)


def _cut_entry(key: str, value: object, length: int, items: int, depth: int) -> Any:
    if value and isinstance(value, str) and is_secret_name(key):
        return MASK
    if key == "secrets" and depth and isinstance(value, list | tuple):
        return _cut_words(value, length, items, depth, flag="--secret")
    return _cut(value, length, items, depth)


def _cut_words(
    words: Collection[object], length: int, items: int, depth: int, flag: str = ""
) -> list[Any]:
    """Any list may be a command. With `flag`, each item is a value of that flag."""
    shown, before = [], ""
    for word in islice(words, items):
        if not isinstance(word, str):
            shown.append(_cut(word, length, items, depth - 1))
        elif is_reference(flag or before, word):
            shown.append(excerpt(word, length))
        elif (at := start_in_word(word, flag or before)) is not None:
            shown.append(excerpt(word, min(at, length)).removesuffix(MASK) + MASK)
        else:
            shown.append(_cut(word, length, items, depth - 1))
        before = word if isinstance(word, str) else ""
    return shown + [f"[{len(words) - items} more]"] * (len(words) > items)
