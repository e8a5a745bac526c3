"""A request that is sent again under its key gets the first answer, and does nothing more."""

import json
from collections.abc import Callable
from sqlite3 import Connection
from typing import Any

from carl.bridges.camp.accounts import Member
from carl_core.errors import InputError
from carl_core.files import to_json
from carl_core.hashing import hash_value


def once(db: Connection, caller: Member, key: str, request: object, work: Callable[[], Any]) -> Any:
    """Keys are the org's own. `work` is done in this transaction, so both are kept or neither."""
    digest = hash_value([caller.id, request])
    query = "SELECT request, answer FROM answers WHERE org = ? AND key = ?"
    if row := db.execute(query, (caller.org_id, key)).fetchone():
        if row[0] != digest:
            message = "That Idempotency-Key was used for another request."
            raise InputError("carl.camp.conflict", message, "Use a new key.")
        return json.loads(row[1])
    answer = work()
    row = (caller.org_id, key, digest, to_json(answer))
    db.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", row)
    return answer
