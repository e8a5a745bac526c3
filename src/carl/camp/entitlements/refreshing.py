"""Asking the camp for a new token, and deciding whether to trust the key that signed it."""

import re
import time

from carl.camp.client import ONCE, Client
from carl.camp.entitlements import cache, pins, stored, tokens
from carl.camp.entitlements.pins import Pin
from carl.camp.entitlements.tokens import Key
from carl.camp.session import Session
from carl_core.errors import CarlError, Refused
from carl_core.retry import Transient

OTHER_KEY = "carl.entitlements.other_key"


def refresh(
    session: Session, timeout: float = 10, *, repin: bool = False, only_key: str | None = None
) -> Pin:
    """Raises `Transient` if the camp is down, which alone leaves the cached token in use."""
    try:
        before = pins.intact(session.url) if repin else pins.pinned(session.url)
        asked = cache.Asked(time.time(), before)
        with Client(session, timeout=timeout, backoff=ONCE) as camp:
            token = _token(camp)
            pin = Pin(session.issuer, _signer(camp, token, None if repin else before))
        claims = tokens.verified(token, pin.key, session)
        cache.check_clock(claims)
    except Transient as error:
        down = Transient(cache.NETWORK_UNAVAILABLE, error.message, error.hint)
        cache.note_failure(session, down, ends_grace=False)
        raise down from error
    except CarlError as error:
        # Also for an answer that can't be checked: it may be a no, or the old key a stolen one.
        cache.note_failure(session, error, ends_grace=True)
        raise
    if only_key not in (None, pin.key.id):
        message = f"{session.url} signs with key {pin.key.id}, not {only_key}. Nothing was pinned."
        raise Refused(OTHER_KEY, message, "Check the id, and the address, with the camp's admin.")
    cache.keep(session, token, claims, pin, asked)
    return pin


def _token(camp: Client) -> str:
    given = camp.get(tokens.ROUTE)
    token = given.get("token") if isinstance(given, dict) else None
    if not isinstance(token, str) or len(token) > stored.LARGEST // 2:
        raise camp.not_a_camp("no entitlements token")
    return token


def _signer(camp: Client, token: str, pin: Pin | None) -> Key:
    if not re.fullmatch(r"[0-9a-f]{32}", id := tokens.signer_of(token)):
        raise tokens.invalid("it names no camp's key")
    if pin and pin.issuer != camp.session.issuer:
        raise pins.stale(f"The camp at {camp.url} isn't the one whose key was pinned there.")
    if pin and pin.key.id == id:
        return pin.key
    published, vouchers = _published(camp)
    if pin and (key := tokens.vouched_for(pin.key, vouchers, pin.issuer).get(id)):
        return key
    if id not in published:
        raise tokens.invalid("the camp doesn't publish the key that it names")
    if pin:
        raise pins.stale(
            f"{camp.url} signs with a new key, which the pinned one ({pin.key.id}) "
            "doesn't vouch for."
        )
    return published[id]


def _published(camp: Client) -> tuple[dict[str, Key], list[str]]:
    given = camp.answer_of(camp.exchange("GET", tokens.KEYS_ROUTE))
    try:
        keys = [Key(each["x"]) for each in given["keys"]]
        return {key.id: key for key in keys}, [*map(str, given.get("vouchers", []))]
    except stored.DAMAGE as error:
        raise tokens.invalid("the camp's published keys can't be read") from error
