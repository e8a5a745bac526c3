"""Every name that has been offered. It only grows, since scripts rely on each."""

from collections.abc import Collection

from scripts.references.markdown import Unfit

FILE = "scripts/references/released.txt"
_OPENING = "# `make docs` adds to this list. Take a line out only if no release has had it."


def extended(text: str, offered: Collection[str]) -> str:
    known = {line for line in text.splitlines() if line and not line.startswith("#")}
    if gone := sorted(known - {*offered}):
        fix = f"Bring it back; or, if no release has had it, take it out of {FILE}."
        raise Unfit(*(f"`{name}` is gone, and scripts may rely on it. {fix}" for name in gone))
    return "\n".join([_OPENING, *sorted(offered), ""])
