"""Some lines of a file of any size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carl.agent.files.confinement import opened, shown
from carl.agent.files.decoding import Text
from carl.agent.files.walking import some
from carl.runtime.operation import Context
from carl_core.errors import InputError

MOST_CHARACTERS = 32_000
LONGEST_LINE = 2_000
ENDLESS = 1 << 20
"""Reading stops at a line this long, whose end may be gigabytes away."""
CUT = " [… cut]"


def some_lines(context: Context, path: Path, start: int, count: int) -> dict[str, Any]:
    name, longest = shown(context, path), MOST_CHARACTERS if count == 1 else LONGEST_LINE
    kept: list[str] = []
    cut, room, more = [], MOST_CHARACTERS, False
    with opened(context, path) as file:
        text = Text(file, name)
        for line in _lines(context, text, start, name):
            if more := len(kept) == count or (bool(kept) and room < min(len(line), longest)):
                break
            if len(line) > longest + 1:
                cut.append(str(start + len(kept)))
            kept.append(line[:longest] + CUT + "\n" if len(line) > longest + 1 else line)
            room -= len(kept[-1])
            if more := len(line) > ENDLESS:
                break
    notes, whole = text.encoding.notes, "".join(kept)
    if cut:
        how = "`handle read` gives any bytes" if count == 1 else "Read one alone for more of it"
        notes.append(f"Lines cut at {longest:,} characters: {some(cut)}. {how}.")
    if "\ufffd" in whole:
        notes.append(f"\ufffd stands for bytes that are not {text.encoding.name.upper()}.")
    return {
        "path": name,
        "start": start,
        "text": whole,
        "next": start + len(kept) if more else None,
        "notes": notes if kept else ["The file is empty."],
    }


def _lines(context: Context, text: Text, start: int, name: str) -> Iterator[str]:
    to_skip, partial, any_given, unended = start - 1, "", False, False
    for block in text.blocks():
        context.poll()
        # Masking is the slow part, so blocks on the way are only counted.
        if (breaks := block.text.count("\n")) < to_skip:
            to_skip, unended = to_skip - breaks, not block.text.endswith("\n")
            continue
        *lines, partial = (partial + block.masked().split("\n", to_skip)[-1]).split("\n")
        to_skip, unended, any_given = 0, False, any_given or bool(lines)
        yield from (f"{line}\n" for line in lines)
        if len(partial) > ENDLESS:
            break
    if partial:
        yield partial
    elif start > 1 and not any_given:
        total = start - 1 - to_skip + unended
        raise InputError(
            "carl.file.past_the_end",
            f"{name} has only {total:,} line{'s' * (total != 1)}.",
            "Give an earlier start.",
        )
