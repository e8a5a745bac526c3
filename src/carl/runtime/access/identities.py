"""The identities that have been issued: listing, naming and revoking them."""

import json
import time
from collections.abc import Sequence
from typing import Any

from carl.runtime.access.tokens import describe, principal_of
from carl.runtime.database import transaction
from carl.runtime.principal import Principal
from carl_core.errors import InputError


def issued() -> list[dict[str, Any]]:
    """Newest first."""
    with transaction() as db:
        rows = db.execute("SELECT claims, revoked FROM identities ORDER BY rowid DESC").fetchall()
    found = [(principal_of(json.loads(claims)), revoked) for claims, revoked in rows]
    revoked_ids = {each.id for each, revoked in found if revoked}

    def status(each: Principal) -> str:
        if revoked_ids & {each.id, each.parent}:
            return "revoked"
        return "active" if time.time() < (each.expires or 0) else "expired"

    return [describe(each) | {"status": status(each)} for each, _ in found]


def session_named(reference: str) -> str:
    """By its id or a unique prefix, by its agent's name, or `last`. Live agents come first."""
    known = issued()
    if any(each["session"] == reference for each in known):
        return reference
    if reference == "last" and known:
        return str(known[0]["session"])
    found = [each for each in known if reference in (each["name"], f"agent:{each['name']}")]
    # A server's connections have their token's name, and what it is given holds for them.
    found = [each for each in found if not each["parent"]] or found
    found = found or [it for it in known if reference and it["session"].startswith(reference)]
    live = [each for each in found if each["status"] == "active"]
    if len(sessions := sorted({each["session"] for each in live or found})) == 1:
        return str(sessions[0])
    raise InputError(
        "carl.identity.ambiguous" if sessions else "carl.identity.not_found",
        f"'{reference}' could be the session {' or '.join(sessions[:5])}."
        if sessions
        else f"There is no session or agent '{reference}'.",
        "`carl identity list` shows the sessions. `carl identity issue NAME` begins one.",
    )


def revoke(ids: Sequence[str]) -> None:
    with transaction() as db:
        db.executemany("UPDATE identities SET revoked = 1 WHERE id = ?", [(each,) for each in ids])


def revoke_session(session: str) -> None:
    revoke([each["id"] for each in issued() if each["session"] == session])
