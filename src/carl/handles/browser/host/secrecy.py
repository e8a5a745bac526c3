"""The secrets that were typed on a page. They are matched here, since a frame may be anyone's."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from carl_core import redaction
from carl_core.errors import Refused

_OURS = ("code", "kind", "answer")


class Secrets:
    def __init__(self) -> None:
        self._patterns: dict[re.Pattern[str], set[str]] = {}
        """Each with its origins."""

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def add(self, value: str, origin: str) -> None:
        redaction.remember(value)
        self._patterns.setdefault(_pattern(value), set()).add(origin)

    def along_with(self, texts: list[str]) -> "Secrets":
        more = Secrets()
        more._patterns = self._patterns | {re.compile(re.escape(each)): set() for each in texts}
        return more

    def spans(self, text: str) -> list[tuple[int, int]]:
        return sorted(found.span() for each in self._patterns for found in each.finditer(text))

    def would_leave(self, text: str, origin: str | None) -> bool:
        return any(origin not in its and each.search(text) for each, its in self._patterns.items())

    def hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: it if key in _OURS else self.hidden(it) for key, it in value.items()}
        if isinstance(value, list):
            return [*map(self.hidden, value)]
        if not (self and isinstance(value, str)):
            return value
        parts, done = [], 0
        for start, end in self.spans(value):
            parts += [value[done:start], redaction.MASK] if start >= done else []
            done = max(done, end)
        return "".join([*parts, value[done:]])

    def forbid(self, what: str, hint: str) -> None:
        if self:
            raise guarded(f"A secret was typed on this page, so {what}.", hint)


def guarded(message: str, hint: str) -> Refused:
    return Refused("carl.browser.guards_secret", message, hint)


def _pattern(value: str) -> re.Pattern[str]:
    """In any case, spaced out or not, each character escaped or not, or as base64 or hex."""
    words = [
        r"[\s\u200b\xad]*+".join(f"(?:{'|'.join(_spellings(each))})" for each in word)
        for word in value.split()
    ]
    loose = r"(?:\s|\+|%(?:25)?(?:20|09|0A|0D)|\\[nrt])*?".join(words)
    encoded = sorted(map(re.escape, redaction.encodings(value)), key=len, reverse=True)
    return re.compile("|".join([*encoded, f"(?i:{loose})"]))


def _spellings(character: str) -> Iterator[str]:
    for encoding in ("utf-8", "cp1252"):
        with suppress(UnicodeEncodeError):
            if encoding == "utf-8" or not character.isascii():
                yield "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(encoding))
    if not character.isalnum() or not character.isascii():
        code = ord(character)
        yield rf"&#{code};|%26%23{code}%3b|\\u{code:04x}|\\{re.escape(character)}"
        if (entity := html.escape(character)) != character:
            yield entity
    yield re.escape(character)
