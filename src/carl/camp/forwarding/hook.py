"""A command's part: it notes its steps, and starts a sender. It never connects to the camp."""

import fcntl
import logging
import os
import sys
import threading
from pathlib import Path

from carl.camp import session as sessions
from carl.camp.forwarding import outbox, stretches
from carl.runtime.database import transaction
from carl.runtime.watching.forwarding import SWITCH as SWITCH
from carl.runtime.watching.forwarding import is_disabled as is_disabled
from carl_core.steps import Step


def begin() -> None:
    """Before an operation, which may sign out or change the consent."""
    with transaction() as db:
        stretches.observe(db)


def offer(step: Step) -> None:
    with transaction() as db:
        now = stretches.observe(db)
        if is_disabled() or step.details.get("held_back") or not now.telemetry:
            return
        outbox.add(db, step, now.account)
        has_work = outbox.has_work(db, now.account)
        fault = step.actor.startswith("person:") and outbox.untold_fault(db, now.account)
    if fault:
        # These may be the camp's own words, on their way to a terminal.
        said = "".join(
            filter(str.isprintable, f"{fault.message} {fault.hint or ''} [{fault.code}]")
        )
        logging.getLogger("carl").warning("Not all was sent to the camp. %s", said)
    if has_work:
        start_sender()


def lock_file() -> Path:
    """Locked for as long as a sender lives, and it holds that sender's process id."""
    return sessions.file().with_name("sender.lock")


def take_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def start_sender() -> None:
    """Unless one lives. It inherits the lock, so that no second one starts while it loads."""
    descriptor = os.open(lock_file(), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not take_lock(descriptor):
            return
        import subprocess

        from carl.runtime import children

        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "carl.camp.forwarding", str(descriptor)],
            cwd="/",
            env=children.for_an_errand(),
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.ftruncate(descriptor, 0)
        os.write(descriptor, b"%d\n" % child.pid)
        # Or a process that lives long would gather zombies.
        threading.Thread(target=child.wait, name="carl-forwarding", daemon=True).start()
    finally:
        os.close(descriptor)
