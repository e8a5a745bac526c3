"""The sender: a process that outlives the command, until all is sent or the camp stays down."""

import os
import sys
import time

from carl.camp import session as sessions
from carl.camp.client import ONCE, Client
from carl.camp.forwarding import hook, outbox, stretches
from carl.camp.forwarding.sending import Delivery
from carl.camp.session import Session
from carl.runtime.database import transaction
from carl_core.errors import CarlError, as_carl_error
from carl_core.redaction import mask
from carl_core.retry import Transient

PATIENCE_SECONDS = 120
PAUSE_SECONDS = 0.5
"""Between rounds, so that a busy agent's steps go in batches."""
LONGEST_PAUSE = 5


def main(lock: int) -> None:
    emptied = _work()
    os.close(lock)
    # A command that added a step just now found the lock taken, and started no sender.
    if emptied and _session_with_work():
        hook.start_sender()


def _work() -> bool:
    pause, last_progress = PAUSE_SECONDS, time.monotonic()
    while session := _session_with_work():
        with Client(session, timeout=15, backoff=ONCE) as camp:
            delivery = Delivery(camp)
            try:
                delivery.send_all()
            except Transient as error:
                if delivery.steps or delivery.blocks:
                    last_progress = time.monotonic()
                if time.monotonic() - last_progress > PATIENCE_SECONDS:
                    hint = "It is kept, and the next command or `carl ledger replay` sends it."
                    outbox.note_fault(session.account, CarlError(error.code, error.message, hint))
                    return False
                pause = max(min(2 * pause, LONGEST_PAUSE), min(error.after or 0, 60))
            except Exception as cause:  # noqa: BLE001 - the next command tells the user
                if (fault := as_carl_error(cause)).code == "carl.forwarding.withdrawn":
                    continue
                fault.message = mask(fault.message)
                outbox.note_fault(session.account, fault)
                return False
            else:
                outbox.note_fault(session.account, delivery.refusal)
                pause, last_progress = PAUSE_SECONDS, time.monotonic()
        time.sleep(pause)
    return True


def _session_with_work() -> Session | None:
    # First, since a transaction would make again a state that has been deleted.
    if not sessions.file().exists():
        return None
    with transaction() as db:
        now = stretches.observe(db)
        has_work = now.telemetry and outbox.has_work(db, now.account)
        return sessions.current() if has_work else None


if __name__ == "__main__":
    main(int(sys.argv[1]))
