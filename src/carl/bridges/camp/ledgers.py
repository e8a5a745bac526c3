"""The camp's copy of each machine's ledger. It may have gaps, and no block in it ever changes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Annotated, Any, Literal

from cryptography.exceptions import InvalidSignature
from pydantic import Field

from carl.bridges.camp import activity
from carl.bridges.camp.accounts import Member
from carl.bridges.camp.activity import Digest, Strict, Summary
from carl.camp.forwarding import seals, signals
from carl.runtime.ledger import lines
from carl_core.errors import InputError, Refused

Number = Annotated[int, Field(ge=1, lt=10**18)]
_SAME_IN_BOTH = ("id", "chain", "actor", "action", "time", "outcome")


class Link(Strict):
    number: Number
    hash: Digest


class Seal(Strict):
    format: Literal[1]
    account: str
    number: Number
    hash: Digest
    previous: Digest | None
    """None in a block that says that the ledger's head was damaged."""
    follows: Link | None
    step: Summary


class Sent(Strict):
    seal: Annotated[str, Field(max_length=30_000)]
    signature: Annotated[str, Field(pattern="^[0-9a-f]{128}$")]
    line: str | None = None


@dataclass(frozen=True)
class Checked:
    sent: Sent
    seal: Seal
    content: dict[str, Any] | None


def check(sent: Sent, key: str, account: str) -> Checked:
    """All that can be seen in the block alone."""
    try:
        seal = Seal.model_validate_json(sent.seal)
    except ValueError as error:
        hint = "The camp and your CARL may be of different versions."
        raise InputError("carl.camp.invalid", "That isn't a block's seal.", hint) from error
    try:
        signed = seals.SIGNED_AS + sent.seal.encode()
        lines.public_key(key).verify(bytes.fromhex(sent.signature), signed)
    except InvalidSignature as error:
        raise _refusal("edited", seal, "is not as the key signed it") from error
    if seal.account != account:
        raise _refusal("edited", seal, "was sealed for another account")
    if seal.number == 1 and seal.previous not in (None, lines.EMPTY.hash):
        raise _refusal("edited", seal, "names a block before it")
    return Checked(sent, seal, None if sent.line is None else _content(sent.line, seal, key))


def _content(text: str, seal: Seal, key: str) -> dict[str, Any]:
    line = text.encode(errors="replace")
    label = lines.label_of(line)
    if not (
        label
        and (label.number, label.previous or None, label.key) == (seal.number, seal.previous, key)
        and lines.digest(line) == seal.hash
        and lines.is_signed(line, lines.public_key(key))
    ):
        raise _refusal("edited", seal, "is not the one that was sealed")
    try:
        step = seals.step_in(line)
        told, content = signals.summary(step), activity.shallow(signals.content(step))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _refusal("edited", seal, "holds no step") from error
    if any(told[name] != getattr(seal.step, name) for name in _SAME_IN_BOTH):
        raise _refusal("edited", seal, "holds another step than its seal says")
    return content


class Ledger:
    def __init__(self, db: Connection, member: Member, key: str) -> None:
        self._db, self._member, self._key, self._own = db, member, key, (member.id, key)

    def held(self) -> list[tuple[int, int]]:
        query = "SELECT first, last FROM block_ranges WHERE member = ? AND key = ? ORDER BY first"
        return self._db.execute(query, self._own).fetchall()

    def add(self, block: Checked) -> bool:
        """Whether it was new."""
        seal = block.seal
        if same := self._nearest("=", seal.number):
            if same[1] != seal.hash:
                raise _refusal("forked", seal, "is not the one that the camp has under that number")
            return False
        self._check_links(seal)
        sent, links = block.sent, (seal.number, seal.hash, seal.previous)
        row = (*self._own, *links, sent.seal, sent.signature, sent.line, time.time())
        self._db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        self._widen_ranges(seal.number)
        self.note(damaged_at=None if seal.previous else seal.number)
        activity.keep(self._db, self._member, seal.step, block.content, (self._key, seal.number))
        return True

    def note(self, damaged_at: int | None = None, forked_at: object = None) -> None:
        query = """INSERT INTO ledgers VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
            last_heard = excluded.last_heard,
            damaged_at = coalesce(damaged_at, excluded.damaged_at),
            forked_at = coalesce(forked_at, excluded.forked_at)"""
        row = (*self._own, self._member.org_id, time.time(), damaged_at, forked_at)
        self._db.execute(query, row)

    def _check_links(self, seal: Seal) -> None:
        before, after = self._nearest("<", seal.number), self._nearest("=", seal.number + 1)
        if (before and before[0]) != (seal.follows and seal.follows.number):
            message = f"Block {seal.number} doesn't name the last one before it that the camp has."
            raise InputError("carl.ledger.conflict", message, "Run `carl ledger replay`.")
        if before and seal.follows:
            is_next = before[0] == seal.number - 1 and seal.previous
            if before[1] != seal.follows.hash or (is_next and before[1] != seal.previous):
                raise _refusal("forked", seal, f"doesn't follow from the camp's block {before[0]}")
        if after and after[2] not in (None, seal.hash):
            raise _refusal("forked", seal, f"doesn't lead to the camp's block {after[0]}")

    def _nearest(self, relation: Literal["<", "="], number: int) -> tuple[int, str, str] | None:
        query = f"""SELECT number, hash, previous FROM blocks
            WHERE member = ? AND key = ? AND number {relation} ? ORDER BY number DESC LIMIT 1"""
        row: tuple[int, str, str] | None = self._db.execute(query, (*self._own, number)).fetchone()
        return row

    def _widen_ranges(self, number: int) -> None:
        touching = "FROM block_ranges WHERE member = ? AND key = ? AND (last = ? OR first = ?)"
        values = (*self._own, number - 1, number + 1)
        pairs = self._db.execute(f"SELECT first, last {touching}", values).fetchall()
        ends = [number, *(end for pair in pairs for end in pair)]
        self._db.execute(f"DELETE {touching}", values)
        row = (*self._own, min(ends), max(ends))
        self._db.execute("INSERT INTO block_ranges VALUES (?, ?, ?, ?)", row)


def described(db: Connection, only: Mapping[str, str]) -> list[dict[str, Any]]:
    """The ledgers that were last heard from. `only` is from `activity.visible`."""
    query = f"""SELECT members.name, it.key, last_heard, damaged_at, forked_at,
        sum(last - first + 1), min(first), max(last), count(*) - 1,
        (SELECT number || ':' || hash FROM blocks WHERE member = it.member AND key = it.key
            ORDER BY number DESC LIMIT 1)
        FROM ledgers it JOIN members ON members.id = it.member
        JOIN block_ranges held ON held.member = it.member AND held.key = it.key
        WHERE {" AND ".join(only)} GROUP BY it.member, it.key ORDER BY last_heard DESC LIMIT 1000"""
    names = ["member", "key", "last_heard", "damaged_at", "forked_at"]
    names += ["blocks", "first", "last", "gaps", "head"]
    return [dict(zip(names, row, strict=True)) for row in db.execute(query, (*only.values(),))]


def _refusal(kind: Literal["edited", "forked"], seal: Seal, fault: str) -> Refused:
    hints = {
        "edited": "Run `carl ledger verify`.",
        "forked": "This ledger was rewritten, put back from a copy, or is in use on two machines. "
        "To begin anew, export it and move ledger/ and keys/ledger.* out of the user's state.",
    }
    error = Refused(f"carl.ledger.{kind}", f"Block {seal.number} {fault}.", hints[kind])
    error.context = {"block": seal.number}
    return error
