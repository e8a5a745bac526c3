"""A camp's signing keys. The private half is a file, so that a copy of the database signs nothing.

Each key vouches for the next and is then deleted. A client follows that chain from its pin.
"""

import time
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carl.bridges.camp import store
from carl.bridges.camp.accounts import Member
from carl.bridges.camp.store import Camp
from carl.camp.entitlements.tokens import ALGORITHM, AUDIENCE, LIFE, VOUCHER_AUDIENCE, Key
from carl_core.errors import CarlError
from carl_core.files import write_private
from carl_core.steps import new_id


class Rotation(NamedTuple):
    key: Key
    previous: Key | None


def token_for(camp: Camp, member: Member) -> str:
    with camp.transaction() as db:
        now = int(time.time())
        who = {"iss": store.issuer(db), "aud": AUDIENCE, "sub": member.id, "org_id": member.org_id}
        what = {"tier": member.tier, "entitlements": member.entitlements}
        when = {"iat": now, "exp": now + LIFE, "jti": new_id()}
        return signed(camp, _newest(db) or _add(camp, db), who | what | when)


def published(camp: Camp) -> dict[str, Any]:
    """A JWKS of the keys whose tokens may still be alive, newest first, and the vouchers."""
    with camp.transaction() as db:
        if not _newest(db):
            _add(camp, db)
        rows = db.execute("SELECT x, voucher, retired FROM signing_keys ORDER BY number").fetchall()
    alive = [x for x, _, retired in rows if retired is None or time.time() < retired + LIFE]
    return {
        "keys": [Key(x).as_jwk() for x in reversed(alive)],
        "vouchers": [voucher for _, voucher, _ in rows if voucher],
    }


def rotate(camp: Camp, *, vouch: bool) -> Rotation:
    with camp.transaction() as db:
        previous = _newest(db)
        db.execute("UPDATE signing_keys SET retired = ? WHERE retired IS NULL", (time.time(),))
        if not vouch:
            db.execute("DELETE FROM signing_keys")
        key = _add(camp, db, previous if vouch else None)
    # Only now is the new one sure to stay. This also clears what a killed rotation left.
    with camp.transaction() as db:
        in_use = _file(camp, _newest(db) or key)
        for each in {*in_use.parent.glob("signing-*.pem")} - {in_use}:
            each.unlink()
    return Rotation(key, previous)


def signed(camp: Camp, key: Key, claims: dict[str, Any]) -> str:
    return jwt.encode(claims, _private(camp, key), ALGORITHM, {"kid": key.id})


def _newest(db: Connection) -> Key | None:
    row = db.execute("SELECT x FROM signing_keys WHERE retired IS NULL").fetchone()
    return row and Key(row[0])


def _add(camp: Camp, db: Connection, vouching: Key | None = None) -> Key:
    key = Key.of((private := Ed25519PrivateKey.generate()).public_key())
    claims = {"iss": store.issuer(db), "aud": VOUCHER_AUDIENCE, "x": key.x}
    voucher = vouching and signed(camp, vouching, claims)
    pem = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_private(_file(camp, key), pem.decode())
    db.execute("INSERT INTO signing_keys (x, voucher) VALUES (?, ?)", (key.x, voucher))
    return key


def _file(camp: Camp, key: Key) -> Path:
    return camp.folder / "keys" / f"signing-{key.id}.pem"


def _private(camp: Camp, key: Key) -> Ed25519PrivateKey:
    unreadable = CarlError(
        "carl.key.unreadable",
        f"{_file(camp, key)} is missing, or isn't the camp's signing key.",
        "Restore it from a backup, or run `carl camp admin rotate --compromised`.",
    )
    try:
        found = serialization.load_pem_private_key(_file(camp, key).read_bytes(), password=None)
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise unreadable from error
    if not (isinstance(found, Ed25519PrivateKey) and Key.of(found.public_key()) == key):
        raise unreadable
    return found
