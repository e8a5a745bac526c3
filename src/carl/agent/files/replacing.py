"""One replacement, matched in the text as it was shown and made in the text as it is."""

import difflib
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice

from carl.agent.files.decoding import masked, with_newlines
from carl.agent.files.walking import some
from carl_core import redaction
from carl_core.errors import InputError, Refused

CONTEXT_LINES = 2
MOST_DIFF_LINES = 60
WIDTH = 200
MOST_COMPARED = 5000


def replaced(raw: str, old: str, new: str, name: str) -> str:
    """`old` is looked for in the masked text, so trying one tells nothing of a secret."""
    text, old, new = with_newlines(raw), with_newlines(old), with_newlines(new)
    at = _only_place(masked(text), old, name)
    # What both share is left alone, with any secret or odd byte in it.
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    middle = new[head : len(new) - tail]
    secrets = redaction.spans(text)
    start, end = (_unmasked(text, secrets, n, name) for n in (at + head, at + len(old) - tail))
    if redaction.MASK in middle and any(start < to and begins < end for begins, to in secrets):
        raise would_lose_secret(name)
    _keep_hidden(text[:start] + middle + text[end:], secrets, start, end, len(middle), name)
    pairs = [found.start() - n for n, found in enumerate(re.finditer("\r\n", raw))]
    start, end = (each + bisect_left(pairs, each) for each in (start, end))
    endings = re.compile(r"\r\n?|\n")
    ending = endings.search(raw, start) or endings.search(raw)
    return raw[:start] + middle.replace("\n", ending[0] if ending else "\n") + raw[end:]


def would_lose_secret(name: str) -> Refused:
    return Refused(
        "carl.file.would_lose_secret",
        f"{name} holds a secret, and {redaction.MASK} is only a mask, which would take its place.",
        "Edit the text on one side of it at a time, or ask the person to make the change.",
    )


def _unmasked(text: str, secrets: list[tuple[int, int]], offset: int, name: str) -> int:
    for start, end in secrets:
        if offset <= start:
            break
        width = len(redaction.MASK) + text.count("\n", start, end)
        if offset < start + width:
            raise would_lose_secret(name)
        offset += end - start - width
    return offset


def _keep_hidden(
    after: str, secrets: list[tuple[int, int]], start: int, end: int, length: int, name: str
) -> None:
    """Some secrets are known only by what stands before them, such as `?token=`."""
    shift, now = length - (end - start), redaction.spans(after) if secrets else []
    kept = [span for span in secrets if span[1] <= start]
    kept += [(begins + shift, ends + shift) for begins, ends in secrets if begins >= end]
    for begins, ends in kept:
        at = bisect_left(now, (begins + 1, 0)) - 1
        if at < 0 or now[at][1] < ends:
            raise Refused(
                "carl.file.would_show_secret",
                f"After that edit, a secret in {name} would no longer be masked.",
                "Leave the text beside it as it is, or ask the person to make the change.",
            )


def _places(text: str, old: str) -> Iterator[int]:
    at = -1
    while (at := text.find(old, at + 1)) >= 0:
        yield at


def _only_place(text: str, old: str, name: str) -> int:
    places = [*islice(_places(text, old), 100)]
    if len(places) > 1:
        lines = [*dict.fromkeys(str(_line_of(text, at)) for at in places)]
        raise InputError(
            "carl.file.several_matches",
            f"`old` is in {name} {len(places)}{' or more' * (len(places) == 100)} times, "
            f"at line {some(lines, 5)}.",
            "Include a line before or after it, so that it matches once.",
        )
    if not places:
        raise InputError("carl.file.no_match", f"`old` is not in {name}.", _nearest(text, old))
    return places[0]


def _line_of(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def _nearest(text: str, old: str) -> str:
    lines, wanted = text.split("\n", MOST_COMPARED)[:MOST_COMPARED], old.strip().split("\n")
    squeezed = ["".join(line[:WIDTH].split()) for line in lines]
    close = difflib.get_close_matches("".join(wanted[0][:WIDTH].split()), squeezed, 1)
    if not (close and close[0]):
        return "Read the file, and copy the text exactly."
    at = squeezed.index(close[0])
    there = "\n".join(line[:WIDTH] for line in lines[at : at + min(len(wanted), 10)])
    return f"Copy it exactly, spaces included. The nearest text, at line {at + 1}, is:\n{there}"


def diff(before: str, after: str) -> str:
    old, new = (
        masked(with_newlines(each)).removesuffix("\n").split("\n") for each in (before, after)
    )
    # Only the changed part is compared, since difflib is slow on a large file.
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    head, tail = max(head - CONTEXT_LINES, 0), max(tail - CONTEXT_LINES, 0)
    old, new = (each[head : len(each) - tail][:MOST_COMPARED] for each in (old, new))
    lines = []
    for line in islice(difflib.unified_diff(old, new, n=CONTEXT_LINES, lineterm=""), 2, None):
        if line.startswith("@@"):
            line = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + head), line)
        lines.append(line if len(line) <= WIDTH else f"{line[:WIDTH]}…")
    more = [f"[… {len(lines) - MOST_DIFF_LINES:,} more lines]"] * (len(lines) > MOST_DIFF_LINES)
    return "\n".join([*lines[:MOST_DIFF_LINES], *more])


def _shared(old: Sequence[str], new: Sequence[str]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))
