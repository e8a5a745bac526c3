"""The user's cards. A name stands for the version that was registered last."""

import json
import time
from dataclasses import dataclass
from typing import Any

from carl.bridges.a2a.cards import Card
from carl.runtime.database import transaction
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, InputError, Refused
from carl_core.files import to_json
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt

_SELECT = "SELECT hash, name, card, origin, identity, registered FROM cards"
SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class Kept:
    hash: str
    name: str
    text: str
    origin: str
    """Where it was fetched from; or, if it wasn't, where it points."""
    identity: str | None
    """Of the agent that registered it."""
    registered: float

    def card(self) -> Card:
        try:
            if hash_value(document := json.loads(self.text)) != self.hash:
                raise ValueError("it no longer has its hash")
        except ValueError as error:
            message = f"The card {self.hash[:12]} is damaged: {error}."
            raise CarlError("carl.a2a.damaged", message, "Register it again.") from error
        return Card(document)


def keep(card: Card, origin: str, who: Principal, *, replace: bool) -> bool:
    """Whether it is new."""
    with transaction() as db:
        rows = db.execute(f"{_SELECT} WHERE name = ? ORDER BY registered", (card.name,))
        versions = [Kept(*row) for row in rows]
        if versions:
            _check_successor(versions[-1], card, origin, who, replace=replace)
        if versions and versions[-1].hash == card.hash and who.is_agent:
            return False
        # Later than the rest, whatever the clock has done.
        now = max([time.time(), *(each.registered + 1e-3 for each in versions)])
        row = (card.hash, card.name, to_json(card.document), origin, who.id, now)
        db.execute("INSERT OR REPLACE INTO cards VALUES (?, ?, ?, ?, ?, ?)", row)
    return all(each.hash != card.hash for each in versions)


def _check_successor(last: Kept, card: Card, origin: str, who: Principal, *, replace: bool) -> None:
    """A name is where tasks and tokens go, so no stranger's card takes it over unnoticed."""
    if who.is_agent and last.identity != who.id and last.hash != card.hash:
        message = f"The name {card.name!r} is someone else's card."
        raise Refused("carl.a2a.name_taken", message, "Ask the person to register it.")
    if last.origin != origin and not replace:
        message = f"{card.name!r} is the agent at {last.origin}, and this card is from {origin}."
        raise InputError("carl.a2a.name_taken", message, "If it has moved, pass --replace.")


def everything() -> list[Kept]:
    """Newest first."""
    with transaction() as db:
        return [Kept(*row) for row in db.execute(f"{_SELECT} ORDER BY registered DESC")]


def find(reference: str) -> Kept:
    """A card chooses its own name, so a name never stands in for another card's hash."""
    kept = everything()
    found = [it for it in kept if it.hash.startswith(reference)]
    found = found if len(reference) >= SHORTEST_PREFIX else []
    found = kept[:1] if reference == "last" else found
    if not (found and reference in ("last", found[0].hash)):
        found = [*dict.fromkeys([*found, *[it for it in kept if it.name == reference][:1]])]
    if len(found) != 1:
        code, fault = ("ambiguous", "more than one") if found else ("not_found", "no")
        message = f"'{excerpt(reference, 100)}' names {fault} card."
        hint = "See `carl agent list`. An agent's address begins with https:// or http://."
        raise InputError(f"carl.a2a.{code}", message, hint)
    return found[0]


def forget(kept: Kept) -> list[str]:
    """With the current version go the earlier ones, or the name would pass to one unnoticed."""
    with transaction() as db:
        query = "SELECT hash FROM cards WHERE name = ? ORDER BY registered DESC"
        versions = [hash for (hash,) in db.execute(query, (kept.name,))]
        gone = versions if versions[:1] == [kept.hash] else [kept.hash]
        for hash in gone:
            db.execute("DELETE FROM cards WHERE hash = ?", (hash,))
            db.execute("DELETE FROM card_syncs WHERE hash = ? AND sent IS NULL", (hash,))
    return gone


def syncs(account: str) -> dict[str, Any]:
    """By hash, when it reached that account's camp. None if it is still to go."""
    with transaction() as db:
        query = "SELECT hash, sent FROM card_syncs WHERE account = ? ORDER BY rowid"
        return dict(db.execute(query, (account,)))


def note_due(account: str, hash: str) -> None:
    with transaction() as db:
        db.execute("INSERT OR IGNORE INTO card_syncs VALUES (?, ?, NULL)", (account, hash))


def note_sent(account: str, hash: str) -> None:
    with transaction() as db:
        query = "UPDATE card_syncs SET sent = ? WHERE account = ? AND hash = ?"
        db.execute(query, (time.time(), account, hash))


def note_refused(account: str, hash: str) -> None:
    with transaction() as db:
        query = "DELETE FROM card_syncs WHERE account = ? AND hash = ? AND sent IS NULL"
        db.execute(query, (account, hash))


def note_withdrawn(account: str, hash: str) -> None:
    with transaction() as db:
        db.execute("DELETE FROM card_syncs WHERE account = ? AND hash = ?", (account, hash))
