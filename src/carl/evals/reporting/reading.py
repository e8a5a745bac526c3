"""A run's files, whether it is live, failed, or from a release that wrote fewer of them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.runtime import registry
from carl.runtime.models import names_a_run
from carl.runtime.operation import Context
from carl.runtime.runs import CONFIG, HISTORY, RECORD, SURFACE, VALIDATIONS, Run
from carl_core.errors import CarlError, InputError
from carl_core.paths import real

Line = dict[str, Any]


def folder_of(reference: str, context: Context) -> Path:
    """Of a run's id, or the folder itself. Nothing in a folder that is named is looked at."""
    if names_a_run(reference):
        return registry.find(context.cwd, reference, lambda damage: None).path
    return real(context.cwd / Path(reference).expanduser())


def open_run(reference: str, context: Context) -> "Stored":
    if names_a_run(reference):
        return Stored(registry.find(context.cwd, reference, context.warn_of))
    if not ((folder := folder_of(reference, context)) / RECORD).is_file():
        raise InputError(
            "carl.run.not_found",
            f"'{reference}' is neither a run's id nor its folder.",
            "`carl run list` shows the runs.",
        )
    return Stored(Run(folder))


def number(value: object) -> float | None:
    """A NaN is stored as null, and a newer metric may be no number at all."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def lines_of(path: Path) -> Iterator[tuple[int, Line]]:
    """Each line and its offset, one at a time. One that is still being written is left."""
    if not path.exists():
        return
    with path.open("rb") as file:
        offset = 0
        for count, raw in enumerate(file, 1):
            if raw.strip():
                try:
                    line = json.loads(raw)
                except (ValueError, RecursionError) as error:
                    if not raw.endswith(b"\n"):
                        return
                    raise damaged(path, f"line {count} is not JSON") from error
                if not isinstance(line, dict):
                    raise damaged(path, f"line {count} is not a JSON object")
                yield offset, line
            offset += len(raw)


def line_at(path: Path, offset: int) -> Line:
    with path.open("rb") as file:
        file.seek(offset)
        line: Line = json.loads(file.readline())
    return line


def damaged(path: Path, fault: str) -> CarlError:
    message = f"Can't read {path}: {fault}."
    return CarlError("carl.run.unreadable", message, "Restore the file from a backup.")


@dataclass(frozen=True)
class Stored:
    """Each file is read once, so a live run stays as it was first seen."""

    run: Run

    @cached_property
    def record(self) -> dict[str, Any]:
        return self.run.read()

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._mapping(CONFIG, self.run.config())

    @cached_property
    def surface(self) -> dict[str, Any]:
        present = (self.run.path / SURFACE).exists()
        return self._mapping(SURFACE, self.run.surface()) if present else {}

    @cached_property
    def history(self) -> list[Line]:
        return self._steps(HISTORY)

    @cached_property
    def validations(self) -> list[Line]:
        return self._steps(VALIDATIONS)

    def _mapping(self, name: str, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise damaged(self.run.path / name, "it holds no keys")
        return value

    def _steps(self, name: str) -> list[Line]:
        lines = [line for _, line in lines_of(self.run.path / name)]
        if not all(isinstance(line.get("step"), int) for line in lines):
            raise damaged(self.run.path / name, "a line has no whole number as its `step`")
        return lines
