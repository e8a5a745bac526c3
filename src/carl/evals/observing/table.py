"""From a log's lines to stages of curves, whatever restarts and repeats the log holds."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from carl.evals.observing.history import Curve, Stage
from carl.evals.observing.spelling import NULL_LOSS, point_of
from carl_core.errors import InputError
from carl_core.redaction import excerpt

MOST_STAGES = 100


@dataclass
class _Column:
    rank: int
    rows: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class _Rows:
    """The lines that share a label."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    columns: dict[str, _Column] = field(default_factory=dict)
    epoch: float = math.nan
    offset: int = 0
    has_steps: bool = False

    def add(self, step: int | None, values: dict[str, tuple[int, float]]) -> None:
        epoch = values.pop("epoch", (0, self.epoch))[1]
        last, trains = self.steps[-1] if self.steps else 0, "loss" in values or "reward" in values
        self.has_steps |= step is not None
        if step is None:
            step = last + (trains or not any(key.startswith("eval_") for key in values))
        else:
            if epoch > self.epoch and step + self.offset < last:
                # It counts its steps afresh in each epoch.
                self.offset = last + (step == 0)
            step += self.offset
        for metric, (rank, value) in values.items():
            column = self.columns.get(metric)
            if not column or rank < column.rank:
                column = self.columns[metric] = _Column(rank)
            if rank == column.rank:
                column.rows.append(len(self.steps))
                column.values.append(value)
        self.steps.append(step)
        self.epoch = epoch


class Table:
    def __init__(self, name: str) -> None:
        self._name = name
        self._groups: dict[tuple[str, ...], _Rows] = defaultdict(_Rows)
        self._label: tuple[str, ...] = ()
        self.notes: list[str] = []
        self.keys: list[str] = []
        """Of its first line, for when none is understood."""

    def add(self, line: dict[str, Any]) -> None:
        self.keys = self.keys or [*line]
        label, step, values = point_of(line)
        if values.keys() - {"epoch"}:
            self._label = label or self._label
            self._groups[self._label].add(step, values)
            self._check_count(len(self._groups))

    def stages(self) -> list[Stage]:
        found: list[Stage] = []
        for label, rows in self._groups.items():
            edges = self._edges(rows)
            self._check_count(len(found) + len(edges) - 1)
            for number, (start, end) in enumerate(pairwise(edges), 1):
                words = [word for word in label if not word.isdecimal()] or [*label]
                words += [f"part {number}"] * (len(edges) > 2)
                found.append(self._stage(excerpt(" ".join(words), 40) or None, rows, start, end))
            if not rows.has_steps:
                self._note("It has no step numbers, so its lines are counted.")
        return found

    def _edges(self, rows: _Rows) -> list[int]:
        """A stage begins where the steps start again, and where rewards first join a loss."""
        loss, reward = (rows.columns.get(name, _Column(0)).rows for name in ("loss", "reward"))
        main, steps = sorted({*loss, *reward}), rows.steps
        falls = [after for before, after in pairwise(main) if steps[after] < steps[before]]
        if len(falls) > max(1, len(main) / 4):
            self._sort(rows)
            return [0, len(steps)]
        edges, opening = {0, len(steps)}, steps[main[0]] if main else 0
        for row in falls:
            if steps[row] <= opening:
                edges.add(row)
                opening = steps[row]
        if reward and (before := bisect_left(loss, reward[0])) > 2:
            # Rewards that are logged only now and then begin nothing.
            gap = reward[1] - reward[0] if len(reward) > 1 else len(steps)
            edges |= {reward[0]} if before > 2 * gap else set()
        return sorted(edges)

    def _sort(self, rows: _Rows) -> None:
        self._note("Its lines are out of order, and were sorted by step.")
        for column in rows.columns.values():
            pairs = zip(column.rows, column.values, strict=True)
            ordered = sorted(pairs, key=lambda pair: rows.steps[pair[0]])
            column.rows = array("q", (row for row, _ in ordered))
            column.values = array("d", (value for _, value in ordered))

    def _stage(self, name: str | None, rows: _Rows, start: int, end: int) -> Stage:
        curves = {}
        for metric, column in rows.columns.items():
            curve, latest = Curve(), -math.inf
            for row, value in zip(column.rows, column.values, strict=True):
                if not start <= row < end:
                    continue
                if (step := rows.steps[row]) <= latest:
                    self._take_back(curve, step)
                if math.isfinite(value):
                    curve.steps.append(step)
                    curve.values.append(value)
                else:
                    curve.broken.append(step)
                latest = step
            if curve.values or curve.broken:
                curves[metric] = curve
        for metric in ("tied", "truncated"):
            if any(not 0 <= each <= 1 for each in curves.get(metric, Curve()).values):
                self._note(f"Its `{metric}` is not a share from 0 to 1, and was left out.")
                del curves[metric]
        nulls, loss = curves.pop(NULL_LOSS, None), curves.get("loss")
        # Strict JSON has no NaN. A null is one only where the loss was always there until it.
        if nulls and loss and len(nulls) > 1 and nulls.steps[0] > loss.steps[-1]:
            self._note("The loss ends in nulls, which were read as NaN.")
            loss.broken += nulls.steps
        ends = [it for each in curves.values() for it in (*each.steps[:1], *each.steps[-1:])]
        ends += [step for each in curves.values() for step in each.broken]
        return Stage(name, curves, min(ends, default=0), max(ends, default=0))

    def _take_back(self, curve: Curve, step: int) -> None:
        self._note("Some steps were logged again, as after a resume. The later lines count.")
        at = bisect_left(curve.steps, step)
        del curve.steps[at:], curve.values[at:], curve.broken[bisect_left(curve.broken, step) :]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _check_count(self, count: int) -> None:
        if count > MOST_STAGES:
            raise InputError(
                "carl.observe.unreadable",
                f"{self._name} holds more than {MOST_STAGES} runs or stages.",
                "Save one run's lines in a file of their own.",
            )
