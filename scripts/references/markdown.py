"""Tables, and the part of a page that is generated."""

import re
from collections.abc import Iterable, Sequence

BEGIN = "<!-- `make docs` writes everything below this line. -->"


class Unfit(Exception):
    """The source can't be described as it stands. Each argument is a fault, with its fix."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        f"| {' | '.join(map(_cell, cells))} |".replace("  |", " |") for cells in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def plain(text: str) -> str:
    """Of a help text, which knows only backticks: a `*` or a `<name>` outside them is no markup."""
    pieces = re.split(r"(`[^`]*`)", text)
    pieces[::2] = [re.sub(r"[*<\[\\$]|(?<!\w)_", r"\\\g<0>", each) for each in pieces[::2]]
    return "".join(pieces)


def below_marker(page: str, blocks: Iterable[str]) -> str:
    opening, marker, _ = page.partition(BEGIN)
    if not marker:
        raise Unfit(f"It lacks the line that ends its opening: {BEGIN}")
    return "\n\n".join([opening + marker, *blocks]) + "\n"


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def literal(value: object) -> str:
    """As it is typed."""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, int | float):
        return re.sub(r"\.0$|(?<=e-)0", "", str(value))
    return f"`{value}`"
