"""The last token that the camp gave. Every read verifies it, and none uses the network."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from carl.camp import session as sessions
from carl.camp.entitlements import pins, stored, tokens
from carl.camp.entitlements.notes import Notes
from carl.camp.entitlements.pins import Pin
from carl.camp.entitlements.tokens import Claims
from carl.camp.session import Session
from carl.runtime.project import user_state
from carl_core.errors import CarlError, Refused, as_carl_error
from carl_core.hashing import hash_value

Status = Literal[
    "fresh", "stale", "offline_grace", "offline_grace_expired", "missing", "corrupt", "unavailable"
]
UP_TO: dict[Status, int] = {"fresh": tokens.LIFE, "stale": 3600, "offline_grace": 24 * 3600}
SKEW = 300
"""Seconds by which the camp's clock may be ahead, or this one be corrected."""
NETWORK_UNAVAILABLE = "carl.entitlements.network_unavailable"
CACHE_CORRUPT = "carl.entitlements.cache_corrupt"
CLOCK_WRONG = "carl.entitlements.clock_wrong"


@dataclass(frozen=True)
class Standing:
    status: Status
    claims: Claims | None = None
    age: float | None = None
    fault: CarlError | None = None
    """What is wrong with the cache, or else why the last refresh failed."""

    @property
    def usable(self) -> Claims | None:
        return self.claims if self.status in UP_TO else None

    def described(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "tier": self.usable.tier if self.usable else "FREE",
            "entitlements": self.usable.entitlements if self.usable else [],
            "age_s": None if self.age is None else int(self.age),
            "key_id": self.claims and self.claims.key_id,
            "reason": self.fault and self.fault.to_dict(),
        }


class Asked(NamedTuple):
    """How things stood when a request began."""

    time: float
    pin: Pin | None


def file() -> Path:
    return user_state() / "entitlements_cache.json"


def standing() -> Standing:
    try:
        if not (session := sessions.current()):
            return Standing("missing")
        with stored.together():
            return _standing(session, Notes.of(session))
    except Refused as error:
        return Standing("corrupt", fault=error)
    except (CarlError, OSError) as error:
        return Standing("unavailable", fault=as_carl_error(error))


def keep(session: Session, token: str, claims: Claims, pin: Pin, asked: Asked) -> None:
    with stored.together():
        if not _is_current(session):
            return
        notes, now = Notes.of(session), time.time()
        pinned, before = pins.intact(session.url), _claims_or_none(session)
        # Another process may have asked later, and finished first.
        is_older = before and claims.issued < before.issued and asked.time < notes.received <= now
        if pinned not in (asked.pin, pin) or (is_older and pinned == pin):
            return
        if before and not {*before.entitlements} <= {*claims.entitlements}:
            notes.withdrawn = before.issued
        if pinned != pin:
            pins.keep(session.url, pin)
        notes.token, notes.received, notes.seen = hash_value(token), now, now
        notes.note(None)
        notes.save()
        stored.write(file(), {"token": token})


def note_failure(session: Session, fault: CarlError, *, ends_grace: bool) -> None:
    with stored.together():
        if not _is_current(session):
            return
        notes = Notes.of(session)
        if ends_grace:
            if before := _claims_or_none(session):
                notes.token, notes.withdrawn = "", before.issued
            drop()
        notes.note(fault)
        notes.save()


def drop() -> None:
    """The caller holds the lock."""
    if file().is_file():
        file().unlink()


def check_clock(claims: Claims, seen: float = 0) -> None:
    """With the clock behind, a token would never grow old."""
    if (behind := max(claims.issued, seen) - time.time()) > SKEW:
        of = "a time that it showed before" if seen > claims.issued else "the camp's"
        raise CarlError(
            CLOCK_WRONG,
            f"This machine's clock is {behind:.0f} s behind {of}, so the token has no known age.",
            "Set the clock right, here or at the camp, and run `carl entitlements show --refresh`.",
        )


def _standing(session: Session, notes: Notes) -> Standing:
    if not (found := _verified(session)):
        # A camp that said no gave an answer. These are the ways of having none.
        unknown = notes.code.startswith("carl.entitlements.")
        return Standing("unavailable" if unknown else "missing", fault=notes.fault)
    (token, claims), now = found, time.time()
    is_noted = notes.token == hash_value(token)
    if not is_noted and claims.issued <= notes.withdrawn:
        raise tokens.invalid("the camp has taken it back since")
    check_clock(claims, notes.seen)
    if now > notes.seen + 10:
        notes.seen = now
        notes.save()
    # A token from a camp whose clock is ahead lasts no longer for that.
    issued = min(claims.issued, notes.received) if is_noted else claims.issued
    age = max(0, max(now, notes.seen) - issued)
    within = (status for status, limit in UP_TO.items() if age <= limit)
    return Standing(next(within, "offline_grace_expired"), claims, age, notes.fault)


def _verified(session: Session) -> tuple[str, Claims] | None:
    try:
        if (found := stored.read(file())) is None:
            return None
        if not isinstance(token := found["token"], str):
            raise TypeError("a token is text")
    except stored.DAMAGE as error:
        hint = "`carl entitlements show --refresh` replaces it."
        raise Refused(CACHE_CORRUPT, f"{file()} is damaged.", hint) from error
    if not (pin := pins.pinned(session.url)):
        raise tokens.invalid(f"no key is pinned for {session.url}")
    return token, tokens.verified(token, pin.key, session)


def _claims_or_none(session: Session) -> Claims | None:
    """Of a cache that is about to go, so what is wrong with it no longer matters."""
    try:
        found = _verified(session)
    except (CarlError, OSError):
        return None
    return found[1] if found else None


def _is_current(session: Session) -> bool:
    """The user may have signed out meanwhile, or in anew."""
    return bool((now := sessions.current()) and now.refresh_token == session.refresh_token)
