"""The index of run folders. The folders are the truth; the database finds them from anywhere."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from carl.runtime.database import transaction
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import find_project, runs_folder, user_state
from carl.runtime.runs import EVALUATION, EVENTS, RECORD, RESUMABLE, Run, describe_process
from carl_core.errors import CarlError, InputError
from carl_core.files import drop_half_line, remove_partial_writes


def create(cwd: Path, fill: Callable[[Run], None], **fields: Any) -> Run:
    """A new run, owned by this process. Nobody sees it until `fill` has written its files."""
    folder = runs_folder(cwd)
    run = Run(folder / secrets.token_hex(5))
    run.path.mkdir(parents=True)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")
    fill(run)
    run.begin(**fields, folder=str(cwd.resolve()))
    with transaction() as db:
        db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?)", (run.id, str(run.path)))
    return run


def claim(run: Run) -> None:
    """Take over a stopped run. Of two processes that try at once, one wins."""
    with transaction():
        check_resumable(run)
        if run.read()["status"] == "running":
            return
        run.clear_stop_request()
        remove_partial_writes(run.path)
        drop_half_line(run.path / EVENTS)
        run.update(
            status="running", process=describe_process(os.getpid()), failure=None, finished_at=None
        )


def hand_over(run: Run, spawn: Callable[[], int]) -> None:
    """Give the run to a new process. The lock keeps it from looking before the run is its own."""
    with transaction():
        run.update(process=describe_process(spawn()))


def check_resumable(run: Run) -> None:
    record = run.read()
    if record["method"] == EVALUATION:
        raise InputError(
            "carl.usage.invalid",
            f"Run {run.id} is an evaluation, which can't be resumed.",
            "Start it again with `carl eval run`.",
        )
    if "adapted" in record:
        raise InputError(
            "carl.usage.invalid",
            f"Run {run.id} is a test-time update, which can't be resumed.",
            f"Start it again with `carl adapt {record['adapted']['from_run']} --data FILE`.",
        )
    handed_to_us = record["status"] == "running" and record["process"]["pid"] == os.getpid()
    if handed_to_us or record["status"] in RESUMABLE:
        return
    if record["status"] != "running":
        raise InputError(
            "carl.run.finished",
            f"Run {run.id} has already finished.",
            "To train its result further, start a run with model.start_adapter set to its adapter.",
        )
    raise InputError(
        "carl.run.running",
        f"Run {run.id} is still running.",
        f"Watch it with `carl run wait {run.id}`, or stop it with `carl run stop {run.id}`.",
    )


def known_runs(cwd: Path, *, everywhere: bool) -> list[Run]:
    """The project's runs; or, outside a project or with `everywhere`, all that are indexed."""
    here = [Run(record.parent) for record in runs_folder(cwd).glob(f"*/{RECORD}")]
    with transaction() as db:
        indexed = dict(db.execute("SELECT run_id, run_dir FROM runs"))
        # A project may have been moved, or copied from another machine.
        moved = {run.id: str(run.path) for run in here if indexed.get(run.id) != str(run.path)}
        db.executemany("INSERT OR REPLACE INTO runs VALUES (?, ?)", moved.items())
    if (project := find_project(cwd)) and not everywhere:
        loose = (Run(record.parent) for record in user_state().glob(f"runs/*/{RECORD}"))
        return here + [run for run in loose if run.began_in(project)]
    return [Run(path) for path in map(Path, (indexed | moved).values()) if (path / RECORD).exists()]


def newest_first(runs: list[Run], on_damage: Callable[[CarlError], None]) -> list[dict[str, Any]]:
    records = []
    for run in runs:
        try:
            records.append(run.read())
        except CarlError as error:
            on_damage(error)
    return sorted(records, key=lambda record: record["created_at"], reverse=True)


def find(
    cwd: Path, reference: str, on_damage: Callable[[CarlError], None], *, trained: bool = False
) -> Run:
    """The run with this id or unique prefix. `last` is the newest, or the newest that `trained`."""
    if reference == "last":
        records = newest_first(known_runs(cwd, everywhere=False), on_damage)
        records = [each for each in records if not (trained and each["method"] == EVALUATION)]
        if not records:
            raise InputError(
                "carl.run.not_found",
                "There are no runs here yet.",
                f"Start one with `carl train`.{_or_a_job()}",
            )
        return Run(Path(records[0]["run_dir"]))
    known = known_runs(cwd, everywhere=True)
    matches = [run for run in known if reference and run.id.startswith(reference)]
    if not matches:
        raise InputError(
            "carl.run.not_found",
            f"No run's id starts with '{reference}'.",
            f"`carl run list --all` shows every run.{_or_a_job()}",
        )
    refuse_several("carl.run.ambiguous", reference, sorted(run.id for run in matches))
    return matches[0]


def _or_a_job() -> str:
    if not (user_state() / "camp" / "session.json").exists():
        return ""
    return (
        " A job at your camp is no run until it is downloaded:"
        " use `carl camp job status`, `logs`, `cancel` or `download`."
    )


def count_test_set_use(test_set: str, run: Run) -> int:
    """Note that `run` was judged on these rows, and return how many runs have been."""
    with transaction() as db:
        db.execute("INSERT OR IGNORE INTO test_set_uses VALUES (?, ?)", (test_set, run.id))
        query = "SELECT count(*) FROM test_set_uses WHERE test_set = ?"
        return int(db.execute(query, (test_set,)).fetchone()[0])
