"""Scored dev rows, kept beside the runs: a finished run's own folder is never written again."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from carl.data.rows import Row
from carl.evals.evaluate import Result
from carl.runtime.runs import Run
from carl_core.errors import CarlError, too_new
from carl_core.files import write_json

FORMAT = 1


@dataclass
class Scored:
    source: str
    own: bool
    """The run itself held them out."""
    scorer: str
    higher_is_better: bool
    max_new_tokens: int
    labels: list[str]
    row_form: dict[str, Any]
    rows: list[Row]
    after: list[Result]
    before: list[Result] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)


_STORED = TypeAdapter(Scored)


def folder_of(run: Run) -> Path:
    return run.path.parent.with_name("failures") / run.id


def path_of(run: Run, key: str) -> Path:
    return folder_of(run) / f"{key}.json"


def load(path: Path) -> Scored:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise too_new(str(path), stored["format"], FORMAT)
        return _STORED.validate_python(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise CarlError(
            "carl.failures.unreadable",
            f"{path} is damaged: {type(error).__name__}.",
            "Delete it, and `carl eval failures` will score the rows again.",
        ) from error


def every(run: Run) -> list[Scored]:
    """The newest first."""
    paths = sorted(folder_of(run).glob("[!.]*.json"), key=lambda path: -path.stat().st_mtime)
    return [*map(load, paths)]


def save(path: Path, scored: Scored) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (ignore := path.parent.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    write_json(path, {"format": FORMAT, **_STORED.dump_python(scored, warnings=False)})
