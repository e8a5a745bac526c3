"""The values that a search may try. Each key is one side of a unit cube."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from carl.train.keys import written

Values = dict[str, Any]
DIGITS = 3


def spelt(value: Any) -> str:
    """As `--set` takes it."""
    return "null" if value is None else str(written(value))


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __str__(self) -> str:
        return f"{spelt(self.low)}:{spelt(self.high)}" + ":log" * self.log

    def value_at(self, place: float) -> float:
        low, high = self._ends()
        value = low + place * (high - low)
        value = math.exp(value) if self.log else value
        # A range such as 0.99:0.999 needs more digits than its leading ones.
        narrow = math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))
        value = round(value) if self.whole else float(f"{value:.{DIGITS + max(0, int(narrow))}g}")
        return min(self.high, max(self.low, value))

    def place_of(self, value: Any) -> float:
        if type(value) not in (int, float):
            return 0.5
        low, high = self._ends()
        value = min(self.high, max(self.low, value))
        return float(((math.log(value) if self.log else value) - low) / (high - low))

    def accepted(self, given: Any) -> float | None:
        """A model's value, if it is one of this range."""
        try:
            value = float(given)
        except (TypeError, ValueError, OverflowError):
            return None
        if isinstance(given, bool) or not self.low <= value <= self.high:
            return None
        return value if not self.whole else int(value) if value.is_integer() else None

    def schema(self) -> dict[str, Any]:
        kind = "integer" if self.whole else "number"
        return {"type": kind, "minimum": self.low, "maximum": self.high}

    def _ends(self) -> tuple[float, float]:
        """Half a step out, so that the first and last whole numbers get their share."""
        low, high = self.low - self.whole / 2, self.high + self.whole / 2
        return (math.log(low), math.log(high)) if self.log else (low, high)


@dataclass(frozen=True)
class Choice:
    options: tuple[Any, ...]

    def __str__(self) -> str:
        plain = all("," not in label for label in self._labels)
        return ",".join(self._labels) if plain else json.dumps(self.options, ensure_ascii=False)

    def value_at(self, place: float) -> Any:
        count = len(self.options)
        return self.options[min(count - 1, max(0, int(place * count)))]

    def place_of(self, value: Any) -> float:
        if spelt(value) not in self._labels:
            return 0.5
        return (self._labels.index(spelt(value)) + 0.5) / len(self.options)

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": self._labels}

    @property
    def _labels(self) -> list[str]:
        return [*map(spelt, self.options)]


@dataclass(frozen=True)
class Space:
    sides: dict[str, Range | Choice]
    start: Values
    """What the starting config has for each key. It may lie outside."""

    def values_at(self, point: Sequence[float]) -> Values:
        places = zip(self.sides.items(), point, strict=True)
        return {key: side.value_at(float(place)) for (key, side), place in places}

    def point_of(self, values: Mapping[str, Any]) -> list[float]:
        return [side.place_of(values[key]) for key, side in self.sides.items()]

    def holds(self, values: Mapping[str, Any]) -> bool:
        return values.keys() == self.sides.keys() and all(
            values[key] in side.options
            if isinstance(side, Choice)
            else values[key] is not None and side.accepted(values[key]) == values[key]
            for key, side in self.sides.items()
        )

    def described(self) -> dict[str, str]:
        """As `--search` takes them."""
        return {key: str(side) for key, side in self.sides.items()}
