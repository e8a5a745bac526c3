"""Which steps and blocks are to go to which account, and which have got there.

Only ids are kept here: the trace and the ledger hold the records themselves.
"""

import json
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any, Literal

from carl.camp.forwarding import stretches
from carl.runtime import trace
from carl.runtime.database import transaction
from carl.runtime.recording import is_governed
from carl_core.errors import CarlError
from carl_core.files import to_json
from carl_core.steps import Step

State = Literal["not_forwarded", "waiting", "acknowledged", "refused"]
Ranges = Sequence[Sequence[int]]
"""Block numbers, as [first, last] pairs in order."""
_ADD_BLOCK = "INSERT OR IGNORE INTO camp_blocks (step, account, content) VALUES (?, ?, ?)"


def add(db: Connection, step: Step, account: str) -> None:
    """Only if the login and the consent held from the step's start to its end."""
    spanned = stretches.during(db, step.time)
    if all(each.account == account and each.telemetry for each in spanned):
        row = (step.id, account, all(each.content for each in spanned))
        db.execute("INSERT OR IGNORE INTO unsent_steps VALUES (NULL, ?, ?, ?)", row)
        if is_governed(step):
            db.execute(_ADD_BLOCK, row)


def adopt(account: str, steps: Iterable[tuple[str, float, float]], *, content: bool) -> None:
    """Blocks that the user asks to send, each as its step's id, start and end."""
    with transaction() as db:
        for id, start, end in steps:
            if {each.account for each in stretches.during(db, start, end)} <= {account, ""}:
                db.execute(_ADD_BLOCK, (id, account, content))


def has_work(db: Connection, account: str) -> bool:
    query = """SELECT EXISTS (SELECT 1 FROM unsent_steps WHERE account = :account)
        OR EXISTS (SELECT 1 FROM camp_blocks WHERE account = :account AND state = 'waiting')"""
    return bool(db.execute(query, {"account": account}).fetchone()[0])


def unsent_steps(account: str, limit: int) -> list[tuple[str, Step | None, bool]]:
    """Each with whether its content may go. None for one that the trace no longer has."""
    query = """SELECT unsent.step, steps.step, content FROM unsent_steps unsent
        LEFT JOIN steps ON steps.id = unsent.step
        WHERE account = ? ORDER BY unsent.number LIMIT ?"""
    with transaction() as db:
        rows = db.execute(query, (account, limit)).fetchall()
    return [(id, text and trace.parse(text), bool(content)) for id, text, content in rows]


def steps_sent(ids: Iterable[str]) -> None:
    with transaction() as db:
        db.executemany("DELETE FROM unsent_steps WHERE step = ?", ((id,) for id in ids))


def waiting_blocks(account: str, limit: int) -> dict[str, bool]:
    """By step id, with whether the content may go."""
    query = """SELECT step, content FROM camp_blocks WHERE account = ? AND state = 'waiting'
        ORDER BY rowid LIMIT ?"""
    with transaction() as db:
        return {id: bool(content) for id, content in db.execute(query, (account, limit))}


def settle(key: str, blocks: Iterable[tuple[str, int]], error: CarlError | None = None) -> None:
    """Blocks, each as its step's id and its number: acknowledged, or else refused."""
    ending = ("refused", to_json(error.to_dict())) if error else ("acknowledged", None)
    query = "UPDATE camp_blocks SET state = ?, error = ?, key = ?, block = ? WHERE step = ?"
    with transaction() as db:
        db.executemany(query, ((*ending, key, number, id) for id, number in blocks))


def forget(steps: Iterable[str]) -> None:
    with transaction() as db:
        db.executemany("DELETE FROM camp_blocks WHERE step = ?", ((id,) for id in steps))


def reconcile(account: str, key: str, held: Ranges) -> None:
    """A camp that was restored from a backup lacks blocks that it once acknowledged."""
    edges = [0, *(number for pair in held for number in pair), 2**62]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    query = """UPDATE camp_blocks SET state = 'waiting'
        WHERE account = ? AND state = 'acknowledged' AND key = ? AND block > ? AND block < ?"""
    with transaction() as db:
        db.executemany(query, ((account, key, *gap) for gap in gaps))


def try_again(account: str) -> None:
    query = "UPDATE camp_blocks SET state = 'waiting' WHERE account = ? AND state = 'refused'"
    with transaction() as db:
        db.execute(query, (account,))


def state_of(step: str) -> State:
    with transaction() as db:
        row = db.execute("SELECT state FROM camp_blocks WHERE step = ?", (step,)).fetchone()
    found: State = row[0] if row else "not_forwarded"
    return found


def counts(account: str) -> dict[str, int]:
    with transaction() as db:
        query = "SELECT state, count(*) FROM camp_blocks WHERE account = ? GROUP BY state"
        found = dict(db.execute(query, (account,)))
    return {state: found.get(state, 0) for state in ("acknowledged", "waiting", "refused")}


def refusals(account: str, limit: int = 20) -> list[dict[str, Any]]:
    """The first block for each cause."""
    query = """SELECT min(block), error FROM camp_blocks WHERE account = ? AND state = 'refused'
        GROUP BY error ORDER BY 1 LIMIT ?"""
    with transaction() as db:
        rows = db.execute(query, (account, limit)).fetchall()
    return [{"block": block, **json.loads(error)} for block, error in rows]


def note_fault(account: str, error: CarlError | None) -> None:
    """The sender has no terminal, so the next command tells of it. None means that all went."""
    with transaction() as db:
        if error is None:
            # That later blocks went doesn't mend one that was refused, so that is still told.
            query = """DELETE FROM forwarding_faults WHERE account = ?
                AND (told OR json_extract(error, '$.code') NOT LIKE 'carl.ledger.%')"""
            db.execute(query, (account,))
            return
        query = """INSERT INTO forwarding_faults VALUES (?, ?, 0) ON CONFLICT DO UPDATE
            SET error = excluded.error,
            told = told
                AND json_extract(error, '$.code') = json_extract(excluded.error, '$.code')"""
        db.execute(query, (account, to_json(error.to_dict())))


def untold_fault(db: Connection, account: str) -> CarlError | None:
    query = "SELECT error FROM forwarding_faults WHERE account = ? AND NOT told"
    if not (row := db.execute(query, (account,)).fetchone()):
        return None
    db.execute("UPDATE forwarding_faults SET told = 1 WHERE account = ?", (account,))
    return CarlError(**json.loads(row[0]))
