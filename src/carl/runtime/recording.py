"""Keeping an operation's step: always in the trace, and in the ledger unless it only read."""

import json
import os
import sqlite3
from collections.abc import Iterator

from carl.runtime import trace
from carl.runtime.database import transaction
from carl.runtime.runs import has_ended, on_this_host
from carl_core.errors import CarlError
from carl_core.files import to_json
from carl_core.steps import Step

KILLED = CarlError(
    "carl.killed",
    "The process ended before the operation did, so what it got done is not known.",
    "Look at the files that it names.",
)


def is_governed(step: Step) -> bool:
    return step.outcome == "denied" or any(e != "read" for e in step.details.get("effects", ()))


def announce(step: Step) -> None:
    """Before the work: the step that is to stand for it, should this process be killed."""
    from carl.runtime.ledger import store

    store.check_writable()
    with transaction() as db:
        db.execute("INSERT INTO unfinished VALUES (?, ?, ?)", _row(step))


def keep(step: Step) -> None:
    if not is_governed(step):
        trace.keep(step)
        return
    from carl.runtime.ledger import store

    # It stays unfinished until it is signed, so a kill or a full disk only delays its block.
    try:
        with transaction() as db:
            trace.insert(db, step)
            owe(db, step)
    finally:
        store.append(step)
    _finish(step)


def owe(db: sqlite3.Connection, step: Step) -> None:
    """Once this transaction is committed, the step gets its block even if the process dies."""
    db.execute("INSERT OR REPLACE INTO unfinished VALUES (?, ?, ?)", _row(step))


def _finish(step: Step) -> None:
    with transaction() as db:
        db.execute("DELETE FROM unfinished WHERE id = ?", (step.id,))


def unfinished() -> list[Step]:
    """Each as it is to be recorded if its process dies."""
    with transaction() as db:
        return [trace.parse(step) for (step,) in db.execute("SELECT step FROM unfinished")]


def abandoned() -> Iterator[Step]:
    """Take over the steps of processes that died. The caller keeps them."""
    with transaction() as db:
        rows = db.execute("SELECT process, step FROM unfinished").fetchall()
        steps = [trace.parse(step) for process, step in rows if has_ended(json.loads(process))]
        db.executemany("INSERT OR REPLACE INTO unfinished VALUES (?, ?, ?)", map(_row, steps))
    for step in steps:
        from carl.runtime.ledger.browsing import holds

        # It may have been killed just after its block was written.
        if holds(step.id):
            _finish(step)
        else:
            yield step


def _row(step: Step) -> tuple[str, str, str]:
    return step.id, json.dumps(on_this_host(os.getpid())), to_json(step.to_dict())
