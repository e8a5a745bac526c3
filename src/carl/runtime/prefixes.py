"""Wherever an id is taken, a unique prefix works."""

from collections.abc import Sequence

from carl_core.errors import InputError

MOST_SHOWN = 5


def refuse_several(code: str, reference: str, matches: Sequence[str]) -> None:
    if len(matches) > 1:
        message = f"'{reference}' could be {', '.join(matches[:MOST_SHOWN])}."
        raise InputError(code, message, "Give more of the id.")
