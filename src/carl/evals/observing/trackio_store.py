"""A Trackio project, read from its own files. Trackio need not be installed."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from carl.evals.observing import logs
from carl.evals.observing.history import History
from carl.evals.observing.table import Table
from carl_core.errors import InputError
from carl_core.files import read_lines
from carl_core.redaction import excerpt

KIND = "trackio"
INBOX = "inbox"
"""On a network file system, Trackio writes lines here until its dashboard takes them in."""


class Logged(NamedTuple):
    id: str
    name: str
    latest: str


def folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = os.path.expandvars(os.environ.get("HF_HOME") or f"{cache}/huggingface")
    return Path(os.environ.get("TRACKIO_DIR") or f"{hub}/trackio").expanduser().absolute()


def file_stem(project: str) -> str:
    return "".join(each for each in project if each.isalnum() or each in "-_") or "default"


def database(project: str) -> Path:
    return folder() / f"{file_stem(project)}.db"


def fragments(path: Path) -> list[Path]:
    return sorted((path.parent / INBOX).glob("*/*.jsonl"))


def read(path: Path, waiting: list[Path], wanted: str | None, poll: logs.Poll) -> History:
    history, table = History(KIND, path.stem, []), Table(path.name)
    try:
        with closing(_connect(path)) as db:
            loose = [*_loose_records(path.stem, waiting)]
            run = _choose(_runs(db, loose), wanted, history)
            history.name += f", run {excerpt(run.name, 80)}"
            for step, metrics in _rows(db, loose, run):
                poll()
                # With transformers, Trackio's step counts calls, and `global_step` outranks it.
                table.add({"step": step} | metrics)
    except (sqlite3.Error, ValueError, TypeError, KeyError, RecursionError) as error:
        hint = "Give a project's name, or its .db file."
        raise logs.unreadable(
            f"{path} can't be read as a Trackio project: {error}.", hint
        ) from error
    return logs.finished(history, table)


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        return sqlite3.connect(":memory:")
    # A reader of a write-ahead log must be able to make files beside it.
    still = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return sqlite3.connect(f"{path.as_uri()}?mode=ro{'&immutable=1' * still}", uri=True, timeout=10)


def _id_column(db: sqlite3.Connection) -> str | None:
    """Older stores know a run only by its name. A view could compute without end, so it is none."""
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'metrics'"
    if not db.execute(query).fetchone():
        return None
    columns = [row[1] for row in db.execute("PRAGMA table_info(metrics)")]
    return "run_id" if "run_id" in columns else "run_name"


def _loose_records(stem: str, files: list[Path]) -> Iterator[dict[str, Any]]:
    for file in files:
        for record in read_lines(file)[0]:
            if record["kind"] == "metric" and file_stem(record["project"]) == stem:
                yield record | {"run_id": record.get("run_id") or record["run"]}


def _runs(db: sqlite3.Connection, loose: list[dict[str, Any]]) -> list[Logged]:
    """The one that logged last comes first."""
    found = [Logged(it["run_id"], it["run"], it.get("timestamp") or "") for it in loose]
    if key := _id_column(db):
        query = f"SELECT {key}, run_name, max(timestamp) FROM metrics GROUP BY {key}"
        found += [Logged(*map(str, row)) for row in db.execute(query)]
    by_id = {each.id: each for each in sorted(found, key=lambda each: each.latest)}
    return sorted(by_id.values(), key=lambda each: each.latest, reverse=True)


def _choose(runs: list[Logged], wanted: str | None, history: History) -> Logged:
    if not runs:
        raise InputError(
            "carl.observe.not_found",
            f"The Trackio project {history.name} has no runs on this machine.",
            "`trackio list projects` shows them. TRACKIO_DIR says where they are kept.",
        )
    named = [each for each in runs if wanted in (each.name, each.id)]
    begun = [
        it for it in runs if it.name.startswith(wanted or "") or it.id.startswith(wanted or "")
    ]
    if not named and wanted in (None, "last"):
        named = runs
    if not named and (len({each.name for each in begun}) != 1 or not wanted):
        raise InputError(
            "carl.run.ambiguous" if begun else "carl.run.not_found",
            f"'{wanted}' names {'several runs' if begun else 'no run'} of {history.name}.",
            f"Choose from: {_listed(begun or runs)}.",
        )
    chosen, *others = named or begun
    if others:
        history.notes.append(f"This run logged last. --run chooses another: {_listed(others)}.")
    return chosen


def _listed(runs: list[Logged]) -> str:
    names = [each.name for each in runs]
    shown = [it.name if names.count(it.name) == 1 else f"{it.id} ({it.name})" for it in runs[:10]]
    return ", ".join(excerpt(each, 80) for each in shown) + ", …" * (len(runs) > 10)


def _rows(
    db: sqlite3.Connection, loose: list[dict[str, Any]], run: Logged
) -> Iterator[tuple[Any, dict[str, Any]]]:
    if key := _id_column(db):
        query = f"SELECT step, metrics FROM metrics WHERE {key} = ? ORDER BY id"
        yield from ((step, json.loads(metrics)) for step, metrics in db.execute(query, (run.id,)))
    own = (each for each in loose if each["run_id"] == run.id)
    for record in sorted(own, key=lambda each: each.get("timestamp") or ""):
        yield record.get("step"), record["metrics"]
