"""Least squares on a tree's constants, by Levenberg and Marquardt's method."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import mul

from carl_core.eml import CLIP, FLOOR, INPUTS, Constant, Input, Node, Point, Tree

Column = list[float]
"""A value for each completion."""

SETTLED = 1e-3
"""A step that takes less than this share off the error is the last."""
MOST_DAMPING = 1e6
LARGEST_LOG = 600


@dataclass(frozen=True)
class Table:
    inputs: dict[str, Column]
    targets: Column
    """Rewards, scaled to run from 0 to 1."""

    @classmethod
    def of(cls, points: Sequence[Point], targets: Sequence[float]) -> "Table":
        return cls(dict(zip(INPUTS, map(list, zip(*points, strict=True)), strict=True)), [*targets])


@dataclass(frozen=True)
class Fitted:
    tree: Tree
    error: float


@dataclass(frozen=True)
class _Pass:
    """A tree's values, kept for the way back."""

    tree: Tree
    values: Column
    below: tuple["_Pass", "_Pass"] | None = None


def values(tree: Tree, table: Table) -> Column:
    return _forward(tree, table).values


def tuned(tree: Tree, table: Table, iterations: int) -> Fitted:
    current, damping = _forward(tree, table), 1e-2
    residuals = _residuals(current.values, table.targets)
    error = _dot(residuals, residuals)
    for _ in range(iterations):
        slopes = [*_slopes(current, [float(each != 0) for each in residuals], is_right=False)]
        curvature = [[_dot(one, other) for other in slopes] for one in slopes]
        downhill = [-_dot(each, residuals) for each in slopes]
        while damping < MOST_DAMPING:
            moves = iter(_solve(curvature, downhill, damping))
            trial = _forward(_moved(current.tree, moves, is_right=False), table)
            missed = _residuals(trial.values, table.targets)
            if (after := _dot(missed, missed)) < error:
                break
            damping *= 10
        else:
            break
        settled = after > (1 - SETTLED) * error
        current, residuals, error, damping = trial, missed, after, damping / 10
        if settled:
            break
    return Fitted(current.tree, error / len(residuals))


def _forward(tree: Tree, table: Table) -> _Pass:
    if isinstance(tree, Input):
        return _Pass(tree, table.inputs[tree.name])
    if isinstance(tree, Constant):
        return _Pass(tree, [tree.value] * len(table.targets))
    left, right = _forward(tree.left, table), _forward(tree.right, table)
    # `eml`, written out: a call for each value would take three times as long.
    found = [
        math.exp(CLIP if x > CLIP else -CLIP if x < -CLIP else x)
        - math.log(y if y > FLOOR else FLOOR)
        for x, y in zip(left.values, right.values, strict=True)
    ]
    return _Pass(tree, found, (left, right))


def _residuals(found: Column, targets: Column) -> Column:
    """A head's output is held to 0..1, so to overshoot the best or the worst reward is no error."""
    return [
        0.0 if value > 1 <= target or value < 0 >= target else value - target
        for value, target in zip(found, targets, strict=True)
    ]


def _slopes(at: _Pass, outer: Column, *, is_right: bool) -> Iterator[Column]:
    """Of the output, for each constant from left to right."""
    if isinstance(at.tree, Constant):
        # A constant on the right is seen only through its logarithm, so that is what is moved.
        yield [slope * at.tree.value for slope in outer] if is_right else outer
    elif at.below:
        left, right = at.below
        pairs = zip(outer, left.values, strict=True)
        inner = [slope * math.exp(x) if -CLIP < x < CLIP else 0.0 for slope, x in pairs]
        yield from _slopes(left, inner, is_right=False)
        pairs = zip(outer, right.values, strict=True)
        inner = [-slope / y if y > FLOOR else 0.0 for slope, y in pairs]
        yield from _slopes(right, inner, is_right=True)


def _moved(tree: Tree, moves: Iterator[float], *, is_right: bool) -> Tree:
    if isinstance(tree, Node):
        left = _moved(tree.left, moves, is_right=False)
        return Node(left, _moved(tree.right, moves, is_right=True))
    if isinstance(tree, Input):
        return tree
    move = move if math.isfinite(move := next(moves)) else 0.0
    if is_right:
        return with_logarithm(math.log(max(tree.value, FLOOR)) + move)
    return Constant(min(CLIP, max(-CLIP, tree.value + move)))


def with_logarithm(logarithm: float) -> Constant:
    return Constant(max(FLOOR, math.exp(min(logarithm, LARGEST_LOG))))


def _solve(curvature: list[Column], downhill: Column, damping: float) -> Column:
    """Gauss-Jordan. With its damping the matrix is positive definite, and needs no pivoting."""
    rows = [[*row, end] for row, end in zip(curvature, downhill, strict=True)]
    for at, row in enumerate(rows):
        row[at] += damping * row[at] + 1e-9
    for at, pivot in enumerate(rows):
        if not pivot[at] > 0:
            return [0.0] * len(rows)
        pivot[:] = [value / pivot[at] for value in pivot]
        for row in rows:
            if row is not pivot:
                row[:] = [value - row[at] * other for value, other in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


def _dot(one: Column, other: Column) -> float:
    return float(sum(map(mul, one, other)))
