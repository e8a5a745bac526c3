"""The gate's default tier source. With a cached yes, it never waits for the network."""

import subprocess
import sys
import threading
import time
from concurrent.futures import Future

from carl.camp import session as sessions
from carl.camp.entitlements import cache, stored
from carl.camp.entitlements.cache import Standing
from carl.camp.entitlements.notes import Notes
from carl.camp.session import Session
from carl.runtime import children
from carl.runtime.access.tiers import Held
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Refused
from carl_core.retry import Transient

PATIENCE = 3
"""Seconds, in all, for the one question that is asked when the cache doesn't say yes."""
BETWEEN_REFRESHES = 60


def held(wanted: str, context: Context) -> Held:
    session, found = sessions.require(), cache.standing()
    if (claims := found.usable) and wanted in claims.entitlements:
        if found.status != "fresh":
            _refresh_behind(session, context)
        return Held(claims.tier, claims.entitlements)
    try:
        _ask_briefly(session)
    except Transient as down:
        if not claims:
            raise _unconfirmed(wanted, found, down) from down
        context.warn_of(CarlError(down.code, down.message, "Its last answer stands."))
        return Held(claims.tier, claims.entitlements)
    if not (claims := (found := cache.standing()).usable):
        hint = "Check that its clock and this machine's agree, and that you are still signed in."
        why = CarlError(cache.CLOCK_WRONG, "The camp's new token is of no use.", hint)
        raise _unconfirmed(wanted, found, found.fault or why)
    return Held(claims.tier, claims.entitlements)


def _unconfirmed(wanted: str, found: Standing, cause: CarlError) -> Refused:
    message, told = f"{wanted} can't be confirmed. {cause.message}", cause
    if found.status == "offline_grace_expired":
        message += " The 24 hours of grace are over."
    elif found.fault and found.fault.code.startswith("carl.entitlements."):
        told = found.fault
        message += f" {told.message}" * (told.code != cause.code)
    return Refused(told.code, message, told.hint)


def _ask_briefly(session: Session) -> None:
    """In a thread, since no timeout of a request covers a slow name server or a trickle."""
    from carl.camp.entitlements.refreshing import refresh

    def ask() -> None:
        try:
            answer.set_result(refresh(session, PATIENCE))
        except Exception as error:  # noqa: BLE001 - the thread that waits raises it
            answer.set_exception(error)

    answer = Future[object]()
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer.result(PATIENCE)
    except TimeoutError as error:
        message = f"The camp at {session.url} didn't answer within {PATIENCE} s."
        hint = "`carl entitlements show --refresh` waits longer."
        raise Transient(cache.NETWORK_UNAVAILABLE, message, hint) from error


def _refresh_behind(session: Session, context: Context) -> None:
    """In a process of its own: a thread would die with a short command, or hold up its exit."""
    try:
        with stored.together():
            notes = Notes.of(session)
            if 0 <= time.time() - notes.started < BETWEEN_REFRESHES:
                return
            notes.started = time.time()
            notes.save()
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "carl.camp.entitlements"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=children.for_an_errand(),
            start_new_session=True,
        )
    except OSError as error:
        message = f"Your entitlements can't be refreshed in the background: {error}."
        context.warn_of(CarlError("carl.io.failed", message, "The cached ones are used."))
    else:
        # So that a long-lived process gathers no zombies.
        threading.Thread(target=child.wait, daemon=True).start()
