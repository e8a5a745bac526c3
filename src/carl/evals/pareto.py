"""Of things with several merits, those that nothing beats in all of them at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def unbeaten(things: Sequence[_T], merits_of: Callable[[_T], tuple[float, ...]]) -> list[_T]:
    """More of each merit is better. Equals don't beat each other."""
    merits = {*map(merits_of, things)}

    def is_beaten(own: tuple[float, ...]) -> bool:
        return any(it != own and all(a >= b for a, b in zip(it, own, strict=True)) for it in merits)

    return [each for each in things if not is_beaten(merits_of(each))]
