"""One claimed note, in a process of its own, which can be stopped and can crash."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from carl.autonomy import desk, leases
from carl.autonomy.notes import Note
from carl.runtime import children
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, Refused

TICK, RENEWAL = 0.05, 1
TIME_TO_SAVE = 150
"""Seconds. The process gives its own work somewhat less."""


class Tended:
    def __init__(self, note: Note, context: Context, choice: Mapping[str, str | None]) -> None:
        self._note, self._context, self._choice = note, context, choice
        self._outcome: dict[str, Any] | None = None
        self._offset, self._status = 0, 0
        self._stopped_at: float | None = None

    def work(self, may_go_on: Callable[[], bool]) -> None:
        """`may_go_on` is asked every second."""
        note = self._note
        desk.prepare(note)
        self._offset = desk.events(note)[1]
        # -P keeps the user's own files, such as a random.py, from shadowing modules.
        command = [sys.executable, "-P", "-m", "carl.sitter", note.id, str(note.lease)]
        with (note.folder / desk.OUTPUT).open("ab") as output:
            child = subprocess.Popen(
                [*command, json.dumps(self._choice)],
                cwd=note.start,
                env=children.for_the_person(),
                # It stops when this is closed, as it is if we are killed.
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            self._watch(child, may_go_on)
        finally:
            assert child.stdin
            child.stdin.close()

    def _watch(self, child: "subprocess.Popen[bytes]", may_go_on: Callable[[], bool]) -> None:
        note, renewed = self._note, time.monotonic()
        began = renewed - note.seconds
        while (status := child.poll()) is None:
            time.sleep(TICK)
            self._relay()
            note.seconds = round(time.monotonic() - began, 3)
            if time.monotonic() - renewed >= RENEWAL:
                renewed = time.monotonic()
                if not may_go_on():
                    self._ask_to_stop(child)
            if self._context.stop_requested or self._is_overdue:
                self._ask_to_stop(child)
            if self._stopped_at and time.monotonic() - self._stopped_at > TIME_TO_SAVE:
                child.kill()
        self._status = status
        self._relay()

    @property
    def _is_overdue(self) -> bool:
        return self._note.seconds >= self._note.max_minutes * 60

    def _ask_to_stop(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdin
        child.stdin.close()
        self._stopped_at = self._stopped_at or time.monotonic()

    def _relay(self) -> None:
        events, self._offset = desk.events(self._note, self._offset)
        for event in events:
            if event.kind == "outcome" and event.data["lease"] == self._note.lease:
                self._outcome = event.data
            elif event.kind != "outcome":
                self._context.emit(Event(event.kind, f"  {event.message}", event.data))

    def settle(self, held: Note) -> None:
        """Put what came of it in the note, as it is now in the database."""
        outcome = self._outcome or {}
        held.seconds, held.cost_usd = self._note.seconds, outcome.get("cost_usd", held.cost_usd)
        status, result = outcome.get("status"), outcome.get("result")
        if status == "done":
            held.move_to("done")
            held.result, held.failures = result, 0
        elif status == "waiting":
            leases.wait(held, outcome["waiting"])
        elif status == "failed":
            held.fail(CarlError(**outcome["error"]), result)
        elif self._is_overdue:
            held.fail(out_of_time(held), result)
        elif status == "stumbled":
            leases.stumble(held, CarlError(**outcome["error"]))
        elif self._stopped_at:
            held.move_to("queued")
        else:
            leases.stumble(held, self._crash())

    def _crash(self) -> CarlError:
        killed = f"was ended by a signal ({signal.strsignal(max(1, -self._status))})"
        how = killed if self._status < 0 else f"ended with status {self._status}"
        hint = f"It may have run out of memory. See {self._note.folder / desk.OUTPUT}."
        return CarlError("carl.heartbeat.crashed", f"Its process {how}.", hint)


def out_of_time(note: Note) -> CarlError:
    return Refused(
        "carl.budget.out_of_time",
        f"It used up its {note.max_minutes:g} minutes.",
        f"`carl queue retry {note.id[:8]}` gives it as long again, from where it stopped.",
    )
