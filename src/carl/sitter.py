"""The process that a heartbeat starts for one note. It lends the note the front door's words."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from carl.autonomy import notes
from carl.autonomy.sitting import Command, Sitting
from carl.cli import flow, terminal
from carl.cli.narration import Narrator
from carl.runtime import secret_store
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core import redaction

TIME_TO_SAVE = 140


def main(id: str, lease: str, choice: str) -> None:
    context = Context(Path.cwd(), tokens=())
    signal.signal(signal.SIGTERM, lambda *_: setattr(context, "stop_requested", True))
    lifeline = os.dup(0)
    # Or a user's scorer that reads stdin would wait for ever.
    terminal.discard(0)
    threading.Thread(target=_follow, args=(lifeline, context), daemon=True).start()
    redaction.remember_environment()
    secret_store.remember_all()
    with transaction() as db:
        claimed = notes.select(db, "id = ? AND lease = ?", id, lease)
    for note in claimed:
        Sitting(note, context, json.loads(choice), _parse, Narrator().line).sit()


def _follow(lifeline: int, context: Context) -> None:
    """The heartbeat closes its end to stop us, and so does its death."""
    os.read(lifeline, 1)
    context.stop_requested = True
    threading.Event().wait(TIME_TO_SAVE)
    os._exit(1)


def _parse(text: str) -> list[Command]:
    return [(step.typed, *step.call) for step in flow.steps_in(text)]


if __name__ == "__main__":
    main(*sys.argv[1:])
