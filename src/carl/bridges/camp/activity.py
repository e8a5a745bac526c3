"""The steps that members' machines tell of, and who may see them."""

import json
import time
from collections.abc import Mapping
from sqlite3 import Connection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from carl.bridges.camp import accounts
from carl.bridges.camp.accounts import Member
from carl.camp.forwarding.signals import LONGEST_NAME, SignalType, key_of
from carl_core.errors import InputError, Refused
from carl_core.files import to_json
from carl_core.steps import Outcome

DEEPEST, LARGEST_FACTS = 32, 10_000
LAST_TIME = 2**32


def shallow(value: dict[str, Any]) -> dict[str, Any]:
    """What can be parsed may still be too deep to write out, and would spoil the org's listing."""
    level: list[Any] = [value]
    for _ in range(DEEPEST):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise ValueError(f"it has over {DEEPEST} levels")
    return value


def _small(value: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(shallow(value))) > LARGEST_FACTS:
        raise ValueError(f"it is over {LARGEST_FACTS} bytes")
    return value


Name = Annotated[str, Field(max_length=LONGEST_NAME)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Seconds = Annotated[float, Field(ge=0, lt=LAST_TIME)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Summary(Strict):
    id: Annotated[str, Field(pattern="^[0-9A-Za-z_-]{1,64}$")]
    chain: Name
    parent: Name | None = None
    actor: Name
    action: Name
    time: Seconds
    duration: Seconds
    outcome: Outcome
    facts: Annotated[dict[str, Any], AfterValidator(_small)] = {}


class Signal(Strict):
    key: Digest
    signal_type: SignalType
    step: Summary
    content: Annotated[dict[str, Any], AfterValidator(shallow)] | None = None


def ingest(db: Connection, caller: Member, signal: Signal) -> bool:
    """Whether it was new to the org."""
    if signal.key != key_of(signal.step.id, signal.signal_type):
        message = "A signal's key is the SHA-256 of STEP_ID:SIGNAL_TYPE, and this one's is not."
        raise InputError("carl.camp.invalid", message, "Mend the request.")
    row = (caller.org_id, signal.key, caller.id, signal.step.id, signal.signal_type, time.time())
    if not db.execute("INSERT OR IGNORE INTO signals VALUES (?, ?, ?, ?, ?, ?)", row).rowcount:
        return False
    keep(db, caller, signal.step, signal.content)
    return True


def keep(
    db: Connection,
    caller: Member,
    step: Summary,
    content: Mapping[str, Any] | None,
    block: tuple[str, int] | None = None,
) -> None:
    """The first word on a step stands, but that a signed block replaces an unsigned signal."""
    if block:
        query = "DELETE FROM steps WHERE member = ? AND id = ? AND block IS NULL"
        db.execute(query, (caller.id, step.id))
    columns = (step.time, step.chain, step.actor, step.action, step.outcome)
    records = (to_json(step.model_dump()), None if content is None else to_json(content))
    row = (caller.id, step.id, caller.org_id, *columns, *records, *(block or (None, None)))
    db.execute(f"INSERT OR IGNORE INTO steps VALUES ({', '.join('?' * len(row))})", row)


def visible(db: Connection, caller: Member, name: str | None) -> dict[str, str]:
    """Conditions on a table that has an org and a member, with their values."""
    if not caller.is_admin:
        if name is not None and name.lower() != caller.name.lower():
            message = f"Only an admin of {caller.org} sees another member's activity."
            raise Refused("carl.camp.forbidden", message, "Leave out --member.")
        return {"it.org = ?": caller.org_id, "it.member = ?": caller.id}
    if name is None:
        return {"it.org = ?": caller.org_id}
    # One who was removed is still found by name.
    query = "SELECT 1 FROM members WHERE org = ? AND name = ?"
    if not db.execute(query, (caller.org_id, name)).fetchone():
        accounts.member_named(db, caller.org_id, name)
    return {"it.org = ?": caller.org_id, "members.name = ?": name}


def latest(
    db: Connection, only: Mapping[str, str], limit: int, *, whole: bool = False
) -> list[dict[str, Any]]:
    """Oldest first."""
    query = f"""SELECT members.name, summary, key, block, content IS NOT NULL,
        (SELECT json_group_array(signal_type) FROM signals
            WHERE signals.member = it.member AND step = it.id), {"content" if whole else "NULL"}
        FROM steps it JOIN members ON members.id = it.member
        WHERE {" AND ".join(only)} ORDER BY time DESC LIMIT ?"""
    rows = db.execute(query, (*only.values(), limit)).fetchall()
    return [
        {"member": name, **json.loads(summary), "signals": sorted(json.loads(types))}
        | {"key": key, "block": block, "has_content": bool(has_content)}
        | ({"content": content and json.loads(content)} if whole else {})
        for name, summary, key, block, has_content, types, content in reversed(rows)
    ]


def one(db: Connection, only: Mapping[str, str], reference: str) -> dict[str, Any]:
    """By the start of its id, or `last`."""
    if reference == "last":
        found = latest(db, only, 1, whole=True)
    else:
        found = latest(db, {**only, "instr(it.id, ?) = 1": reference or "?"}, 2, whole=True)
    if not found:
        raise InputError(
            "carl.camp.not_found", "There is no such step.", "See `carl camp activity`."
        )
    if len(found) > 1:
        hint = "Give more of the id, or --member."
        raise InputError("carl.camp.ambiguous", "Several steps' ids start like that.", hint)
    return found[0]
