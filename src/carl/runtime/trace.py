"""Steps, in the database."""

import json
import sqlite3
from collections.abc import Mapping

from carl.runtime.database import transaction
from carl.runtime.tables import trajectories
from carl_core.errors import InputError, too_new
from carl_core.files import to_json
from carl_core.steps import FORMAT, Step


def keep(step: Step) -> None:
    with transaction() as db:
        insert(db, step)


def insert(db: sqlite3.Connection, step: Step) -> None:
    db.execute(
        "INSERT OR REPLACE INTO steps (id, chain, actor, action, outcome, parent, step) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            step.id,
            step.chain,
            step.actor,
            step.action.encode(errors="backslashreplace").decode(),
            step.outcome,
            step.parent,
            to_json(step.to_dict()),
        ),
    )


def is_action(step: Step) -> bool:
    """One that closes a trajectory only sums up others, and is `ok` however they went."""
    return (step.action, step.outcome) != (trajectories.ACTION, "ok")


def patterns(actor: str | None, action: str | None) -> dict[str, str]:
    """What a user means by `--actor` and `--action`. In these, `*` stands for any text."""
    if actor and ":" not in actor:
        actor = f"{actor}:*" if actor in ("agent", "person") else f"*:{actor}"
    given = {"actor": actor, "action": action and action.replace(" ", ".")}
    return {column: pattern for column, pattern in given.items() if pattern is not None}


def steps(
    limit: int | None = None, like: Mapping[str, str] | None = None, **equal_to: str | None
) -> list[Step]:
    """The last `limit`, as they ended. Filter by chain, actor, action, outcome or parent."""
    tests = {f"{column} = ?": value for column, value in equal_to.items() if value is not None}
    wanted = tests | {f"{column} GLOB ?": pattern for column, pattern in (like or {}).items()}
    query = f"SELECT step FROM steps WHERE {' AND '.join(wanted) or 1} ORDER BY number DESC LIMIT ?"
    with transaction() as db:
        rows = db.execute(query, (*wanted.values(), -1 if limit is None else limit)).fetchall()
    return [parse(text) for (text,) in reversed(rows)]


def since(number: int, limit: int = 1000) -> list[tuple[int, Step]]:
    """For a reader that follows along: the steps after this one, each with its own number."""
    query = "SELECT number, step FROM steps WHERE number > ? ORDER BY number LIMIT ?"
    with transaction() as db:
        rows = db.execute(query, (number, limit)).fetchall()
    return [(at, parse(text)) for at, text in rows]


def find(reference: str, chain: str | None = None) -> Step:
    """By id, unique prefix or `last`; with `chain`, only among its steps."""
    with transaction() as db:
        within = "(:chain IS NULL OR chain = :chain)"
        query = f"SELECT step FROM steps WHERE {within} AND id >= :id AND id < :id || 'g' LIMIT 2"
        if reference == "last":
            query = f"SELECT step FROM steps WHERE {within} ORDER BY number DESC LIMIT 1"
        rows = db.execute(query, {"chain": chain, "id": reference or "?"}).fetchall()
    if not rows:
        raise InputError(
            "carl.trace.not_found", f"There is no step '{reference}'.", "See `carl trace list`."
        )
    if len(rows) > 1:
        raise InputError(
            "carl.trace.ambiguous",
            f"Several steps' ids start with '{reference}'.",
            "Give more of the id.",
        )
    return parse(rows[0][0])


def find_chain(reference: str) -> str:
    """By id, unique prefix or `last`; or an agent's name, for its latest."""
    if reference == "last":
        return find("last").chain
    query = "SELECT DISTINCT chain FROM steps WHERE chain >= :id AND chain < :id || '~' LIMIT 2"
    with transaction() as db:
        found = [chain for (chain,) in db.execute(query, {"id": reference})]
        query = "SELECT chain FROM steps WHERE actor = ? ORDER BY number DESC LIMIT 1"
        named = db.execute(query, (f"agent:{reference}",)).fetchone()
    if named and reference not in found:
        return str(named[0])
    if reference not in found and len(found) != 1:
        raise InputError(
            "carl.trace.ambiguous" if found else "carl.trace.not_found",
            f"'{reference}' names {'more than one' if found else 'no'} chain.",
            "`carl trace list` shows each step's chain.",
        )
    return reference if reference in found else str(found[0])


def parse(text: str) -> Step:
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise too_new("A step", stored["format"], FORMAT)
    return Step.from_dict(stored)
