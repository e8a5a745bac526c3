"""Curves drawn in characters. Shape alone tells them apart, so colour is never needed."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rich.text import Text

LABEL = 9
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
"""Braille has two columns of four dots in a character."""

Line = Sequence[tuple[float, float]]


def number(value: float) -> str:
    return f"{value:z.0f}" if 100 <= abs(value) < 1e6 else f"{value:z.3g}"


def plot(
    lines: Sequence[Line],
    marks: Line,
    steps: tuple[int, int],
    size: tuple[int, int],
    colour: str,
    *,
    ascii_only: bool,
) -> Iterator[Text]:
    """`lines` are joined point to point, and each of `marks` is an o. `size` is in characters."""
    (columns, rows), (across, down) = size, (1, 1) if ascii_only else (2, 4)
    values = [value for line in (*lines, marks) for _, value in line]
    low, high = min(values), max(values)
    if number(low) == number(high):
        # Or the last digits of a flat curve would fill the plot.
        pad = abs(high) / 10 or 1
        low, high = low - pad, high + pad

    def place(step: float, value: float) -> tuple[int, int]:
        x = (step - steps[0]) / (steps[1] - steps[0] or 1) * (columns * across - 1)
        return round(x), round((high - value) / (high - low) * (rows * down - 1))

    cells = [[0] * columns for _ in range(rows)]
    for line in lines:
        for x, y in _joined([place(*point) for point in line]):
            cells[y // down][x // across] |= _DOTS[x % across][y % down]
    marked = {(x // across, y // down) for x, y in (place(*point) for point in marks)}
    for y, row in enumerate(cells):
        label = number(high) if y == 0 else number(low) if y == rows - 1 else ""
        edge = ("|+" if ascii_only else "│┤")[bool(label)]
        drawn = Text.assemble((f"{label:>{LABEL - 1}}{edge}", "dim"))
        for x, dots in enumerate(row):
            if (x, y) in marked:
                drawn.append("o", "bold")
            else:
                drawn.append(" " if not dots else "*" if ascii_only else chr(0x2800 + dots), colour)
        yield drawn


def axis(steps: tuple[int, int], columns: int, *, ascii_only: bool) -> Iterator[Text]:
    corner, rule = "+-" if ascii_only else "└─"
    yield Text(f"{corner:>{LABEL}}{rule * columns}", "dim")
    first = f"step {steps[0]}"
    yield Text(f"{'':{LABEL}}{first}{steps[1]:>{max(0, columns - len(first))}}", "dim")


def _joined(points: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from points[:1]
    for (x0, y0), (x1, y1) in pairwise(points):
        length = max(abs(x1 - x0), abs(y1 - y0))
        for at in range(1, length + 1):
            yield round(x0 + (x1 - x0) * at / length), round(y0 + (y1 - y0) * at / length)
