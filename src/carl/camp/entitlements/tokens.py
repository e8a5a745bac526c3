"""What a camp signs: a member's entitlements, and the vouchers for its own next key."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from carl.camp.session import Session
from carl_core.errors import Refused
from carl_core.tiers import TIERS

ROUTE, KEYS_ROUTE = "/api/platform/entitlements", "/.well-known/carl-camp-jwks.json"
ALGORITHM, LIFE = "EdDSA", 15 * 60
# They differ, so that neither kind of statement can pass for the other.
AUDIENCE, VOUCHER_AUDIENCE = "carl-workbench", "carl-camp-keys"
SIGNATURE_INVALID = "carl.entitlements.signature_invalid"
_NOT_TIMES: Any = {"verify_exp": False, "verify_iat": False, "verify_nbf": False}
"""The cache counts a token's age itself, since the grace period goes past `exp`."""


@dataclass(frozen=True)
class Key:
    """A public one."""

    x: str
    """Its 32 bytes, as a JWK spells them."""

    def __post_init__(self) -> None:
        self.public()

    @classmethod
    def of(cls, public: Ed25519PublicKey) -> "Key":
        return cls(base64.urlsafe_b64encode(public.public_bytes_raw()).rstrip(b"=").decode())

    def public(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(base64.urlsafe_b64decode(self.x + "="))

    @property
    def id(self) -> str:
        """A hash of the key, so that people can compare ids and no other key can take one."""
        return hashlib.sha256(self.public().public_bytes_raw()).hexdigest()[:32]

    def as_jwk(self) -> dict[str, str]:
        kind = {"kty": "OKP", "crv": "Ed25519", "use": "sig", "alg": ALGORITHM}
        return kind | {"kid": self.id, "x": self.x}


@dataclass(frozen=True)
class Claims:
    tier: str
    entitlements: list[str]
    issued: int
    key_id: str


def signer_of(token: str) -> str:
    """As the token itself has it, unchecked."""
    try:
        return str(jwt.get_unverified_header(token)["kid"])
    except (jwt.PyJWTError, LookupError, ValueError, RecursionError) as error:
        raise invalid("it is no JWT that names its key") from error


def verified(token: str, key: Key, session: Session) -> Claims:
    try:
        found = _decoded(token, key, session.issuer, AUDIENCE)
    except (jwt.PyJWTError, ValueError, RecursionError) as error:
        raise invalid(_fault(error)) from error
    if (found.get("sub"), found.get("org_id")) != (session.member_id, session.org_id):
        raise invalid("it is another member's")
    tier, names, issued = (found.get(each) for each in ("tier", "entitlements", "iat"))
    if not (
        tier in TIERS
        and isinstance(names, list)
        and all(isinstance(each, str) for each in names)
        and all(type(it) is int and 0 <= it < 2**40 for it in (issued, found.get("exp")))
    ):
        raise invalid("it lacks a tier, entitlements or a time")
    return Claims(found["tier"], names, found["iat"], key.id)


def vouched_for(pinned: Key, vouchers: Iterable[str], issuer: str) -> Mapping[str, Key]:
    """By id: `pinned`, and each key that follows from it. Vouchers come oldest first."""
    trusted = {pinned.id: pinned}
    for voucher in vouchers:
        # One by a key from before the pinned one says nothing to this client.
        if signer := trusted.get(signer_of(voucher)):
            try:
                successor = Key(_decoded(voucher, signer, issuer, VOUCHER_AUDIENCE)["x"])
            except (jwt.PyJWTError, LookupError, TypeError, ValueError, RecursionError) as error:
                raise invalid(f"the voucher for its key is false ({_fault(error)})") from error
            trusted[successor.id] = successor
    return trusted


def invalid(why: str) -> Refused:
    hint = "Run `carl entitlements show --refresh`. If that fails too, tell the camp's admin."
    return Refused(SIGNATURE_INVALID, f"The entitlements token isn't valid: {why}.", hint)


def _decoded(token: str, key: Key, issuer: str, audience: str) -> dict[str, Any]:
    return jwt.decode(
        token, key.public(), [ALGORITHM], _NOT_TIMES, audience=audience, issuer=issuer
    )


def _fault(error: Exception) -> str:
    """In words of ours, since the library's may quote the token."""
    if isinstance(error, jwt.InvalidIssuerError):
        return "another camp issued it"
    if isinstance(error, jwt.InvalidAudienceError):
        return "it is meant for another audience"
    if isinstance(error, jwt.MissingRequiredClaimError):
        return f"it has no {error.claim}"
    return "the pinned key didn't sign it as it stands"
