"""Lines that match. Only masked text is searched, so no pattern can tell what a secret is."""

import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import regex

from carl.agent.files.confinement import opened, shown
from carl.agent.files.decoding import NOT_TEXT, Text
from carl.agent.files.globs import Glob
from carl.agent.files.walking import Walk, some
from carl.runtime.operation import Context
from carl_core.errors import InputError

SECONDS = 10
MOST_MATCHES = 50
MOST_IN_ONE_OF_MANY = 10
WIDTH = 200
LONGEST_PATTERN = 1000
MOST_REPEATS = 100_000
LONGEST_PIECE = 1 << 20
LARGE = 1 << 20
# A comment could hide a count, and recursion fills the memory before the time is up.
_UNBOUNDED = re.compile(r"(?<!\\)(?:\\\\)*\(\?(?:#|[\w-]*x[\w-]*[:)]|R|[+-]?\d|&|P[>&])")


def compiled(pattern: str, *, is_regex: bool) -> regex.Pattern[str]:
    if not 0 < len(pattern) <= LONGEST_PATTERN:
        raise _invalid(f"A pattern has 1 to {LONGEST_PATTERN} characters.", "Give a few words.")
    letters = re.sub(r"\\[pP]\{\w*\}|\\.", "", pattern) if is_regex else pattern
    flags = regex.MULTILINE | (regex.IGNORECASE if letters == letters.lower() else 0)
    if not is_regex:
        return regex.compile(regex.escape(pattern), flags)
    # The library writes out counted repeats as it compiles, which no timeout covers.
    counts = re.findall(r"\{(\d+)", re.sub(r"\s", "", pattern))
    nested = re.search(r"[)}]\s*\{", pattern)
    sizes = [max(int(each), 1) for each in counts]
    if (math.prod(sizes) if nested else sum(sizes)) > MOST_REPEATS:
        raise _invalid("That pattern repeats too much.", "Use * or + for a large count.")
    if _UNBOUNDED.search(pattern):
        raise _invalid("A pattern can't have comments, (?x) or recursion.", "Simplify it.")
    try:
        return regex.compile(pattern, flags)
    except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
        raise _invalid(
            f"That is not a regular expression: {error}.", "Mend it, or leave out `regex`."
        ) from error


def matching(
    context: Context, root: Path, glob: Glob, pattern: regex.Pattern[str]
) -> dict[str, Any]:
    search = _Search(context, root, Walk(context, root, glob), pattern)
    cut = search.run()
    notes = search.walk.left_out.notes()
    notes += [f"There are more matches in {some(search.crowded)}."] if search.crowded else []
    notes += [f"{cut} Narrow the pattern, the path or the glob."] if cut else []
    notes += [] if search.files else ["There was no file to search."]
    return {"matches": search.matches, "complete": not (cut or search.crowded), "notes": notes}


class _Search:
    def __init__(
        self, context: Context, root: Path, walk: Walk, pattern: regex.Pattern[str]
    ) -> None:
        self._context, self._root, self._pattern, self.walk = context, root, pattern, walk
        # Large files come last, so that a dataset doesn't use up the time.
        self.files = sorted(walk, key=lambda each: each.size if each.size > LARGE else 0)
        self._deadline = time.monotonic() + SECONDS
        self.matches: list[dict[str, Any]] = []
        self.crowded: list[str] = []

    def run(self) -> str | None:
        """Why it was cut short, if it was."""
        for path, _ in self.files:
            name = shown(self._context, path)
            try:
                if not self._has_room_for(path, name):
                    return f"Stopped at {MOST_MATCHES} matches."
            except TimeoutError:
                return f"Stopped after {SECONDS} s, in {name}."
            except InputError as error:
                if path == self._root:
                    raise
                self.walk.left_out.add("binary" if error.code == NOT_TEXT else "unreadable", name)
        return None if self.walk.complete else "There are too many files to search them all."

    def _has_room_for(self, path: Path, name: str) -> bool:
        with opened(self._context, path) as file:
            found = _matches(self._context, Text(file, name), self._pattern, self._deadline)
            for count, (line, text) in enumerate(found):
                if len(self.matches) == MOST_MATCHES:
                    return False
                if count == MOST_IN_ONE_OF_MANY and len(self.files) > 1:
                    self.crowded.append(name)
                    break
                self.matches.append({"path": name, "line": line, "text": text})
        return True


def _matches(
    context: Context, text: Text, pattern: regex.Pattern[str], deadline: float
) -> Iterator[tuple[int, str]]:
    last = 0
    for line, piece in _pieces(text):
        at = 0
        while at < len(piece):
            context.poll()
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            found = pattern.search(piece, at, timeout=left, concurrent=True)
            if not found or (found.start() == len(piece) and piece.endswith("\n")):
                break
            line += piece.count("\n", at, found.start())
            begins = piece.rfind("\n", 0, found.start()) + 1
            ends = end if (end := piece.find("\n", found.start())) >= 0 else len(piece)
            if line != last:
                yield line, _around(piece[begins:ends], found.start() - begins)
            at, last, line = ends + 1, line, line + 1


def _pieces(text: Text) -> Iterator[tuple[int, str]]:
    """Whole lines, with the first one's number. A huge line comes in parts that overlap."""
    line, rest = 1, ""
    for block in text.blocks():
        whole, newline, rest = (rest + block.masked()).rpartition("\n")
        if newline:
            yield line, whole + newline
            line += whole.count("\n") + 1
        if len(rest) > LONGEST_PIECE:
            yield line, rest
            rest = rest[-LONGEST_PATTERN:]
    yield line, rest


def _around(line: str, at: int) -> str:
    start = max(min(at - WIDTH // 4, len(line) - WIDTH), 0)
    return "…" * (start > 0) + line[start : start + WIDTH] + "…" * (len(line) > start + WIDTH)


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.file.bad_pattern", message, hint)
