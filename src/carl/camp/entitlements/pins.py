"""The key that is trusted for each camp's address. Signing out leaves it."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from carl.camp import session as sessions
from carl.camp.entitlements import stored
from carl.camp.entitlements.tokens import Key
from carl_core.errors import Refused
from carl_core.hashing import hash_value

JWKS_STALE = "carl.entitlements.jwks_stale"


class Pin(NamedTuple):
    issuer: str
    key: Key
    """Only the newest, so that a retired key can neither sign nor vouch."""


def file(url: str) -> Path:
    """One address has one file, however it is spelled."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    name = hash_value([sessions.host_of(url).rstrip("."), port, parts.path])
    return sessions.file().parent / "pins" / f"{name[-32:]}.json"


def pinned(url: str) -> Pin | None:
    try:
        found = stored.read(file(url))
        return Pin(found["issuer"], Key(found["x"])) if found else None
    except stored.DAMAGE as error:
        # Taking this for a first use would trust whoever answers next.
        raise stale(f"The key pinned for {url} is damaged, in {file(url)}.") from error


def intact(url: str) -> Pin | None:
    """For a repin, which replaces a damaged one too."""
    try:
        return pinned(url)
    except Refused:
        return None


def keep(url: str, pin: Pin) -> None:
    stored.write(file(url), {"url": url, "issuer": pin.issuer, "x": pin.key.x})


def stale(message: str) -> Refused:
    hint = "Ask the camp's admin for its key's id, then run `carl camp repin --key ID`."
    return Refused(JWKS_STALE, message, hint)
