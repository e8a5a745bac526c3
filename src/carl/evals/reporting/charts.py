"""Inline SVG. Colours come from the page's style, so that they follow light and dark."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile
from statistics import fmean

from carl.evals.reporting.markup import Html, tag

Points = Sequence[tuple[int, float]]
Scale = Callable[[float], float]

WIDTH, HEIGHT = 340, 170
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 8, 22
MOST_POINTS = 280
"""About one for each unit of width. Past that, a point is the mean of several steps."""
FEW_POINTS = 40


def line_chart(stages: Sequence[Points], label: str) -> Html:
    """A line for each stage. None may be empty."""
    steps, values = zip(*(point for points in stages for point in points), strict=True)
    levels = ticks(min(values), max(values))
    x = _scale(min(steps), max(steps), LEFT, WIDTH - RIGHT)
    y = _scale(levels[0], levels[-1], HEIGHT - BOTTOM, TOP)
    first, last = min(steps), max(steps)
    room = (last - first) / 6
    between = (at for at in ticks(first, last, whole=True) if first + room < at < last - room)
    marked = sorted({first, *between, last})
    size = steps_to_a_point(len(steps))
    return _svg(
        (WIDTH, HEIGHT),
        label,
        *(tag("line.grid", x1=LEFT, x2=WIDTH - RIGHT, y1=y(at), y2=y(at)) for at in levels),
        *(tag("text.end", f"{at:z.6g}", x=LEFT - 6, y=y(at), dy=4) for at in levels),
        *(tag("text.middle", f"{at:.0f}", x=x(at), y=HEIGHT - 4) for at in marked),
        *(part for points in stages for part in _line(points, size, x, y)),
    )


def steps_to_a_point(steps: int) -> int:
    return math.ceil(steps / MOST_POINTS)


def interval(gain: float, low: float, high: float, least: float, label: str) -> Html:
    """Against no change, and against the `least` gain that counts."""
    levels = ticks(min(0, low), max(least, high))
    x = _scale(levels[0], levels[-1], 26, WIDTH - 26)
    return _svg(
        (WIDTH, 62),
        label,
        tag("line.grid", x1=x(levels[0]), x2=x(levels[-1]), y1=42, y2=42),
        *(tag("text.middle", f"{at:+.6g}" if at else "0", x=x(at), y=58) for at in levels),
        tag("line.zero", x1=x(0), x2=x(0), y1=14, y2=45),
        tag("text.middle", "no change", x=max(30, min(WIDTH - 30, x(0))), y=10),
        *([tag("line.least", x1=x(least), x2=x(least), y1=14, y2=45)] if least else []),
        tag("line.reach", x1=x(low), x2=x(high), y1=29, y2=29),
        tag("circle.estimate", cx=x(gain), cy=29, r=5),
    )


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round values, from at or under `low` to at or over `high`."""
    if high - low <= 1e-4 * max(abs(low), abs(high), 1e-30):
        # Or rounding in the last digits would fill the chart.
        room = 1 if whole else abs(high) / 10 or 1
        low, high = low - room, high + room
    rough = max(high / 4 - low / 4, whole)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough * (1 - 1e-9))
    multiples = count(math.floor(low / step + 1e-9))
    return [at * step for at in takewhile(lambda at: at - 1 + 1e-9 < high / step, multiples)]


def _line(points: Points, size: int, x: Scale, y: Scale) -> Iterator[Html]:
    buckets = [[*zip(*points[at : at + size], strict=True)] for at in range(0, len(points), size)]

    def through(pick: Callable[[Sequence[float]], float]) -> list[str]:
        return [f"{x(fmean(steps))},{y(pick(values))}" for steps, values in buckets]

    if size > 1:
        # A spike is what one looks for, and a mean would hide it.
        yield tag("polygon.range", points=" ".join(through(max) + through(min)[::-1]))
    yield tag("polyline.curve", points=" ".join(through(fmean)))
    if len(points) <= FEW_POINTS:
        for step, value in points:
            said = tag("title", f"step {step}: {value:z.4g}")
            yield tag("circle.point", said, cx=x(step), cy=y(value), r=2.2)


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    if low == high:
        return lambda value: (start + end) / 2
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _svg(size: tuple[int, int], label: str, *parts: Html) -> Html:
    return tag("svg", parts, viewBox=f"0 0 {size[0]} {size[1]}", role="img", aria_label=label)
