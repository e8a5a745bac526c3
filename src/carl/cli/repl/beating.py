"""The heartbeat beside the REPL. It is a process of its own, so the prompt never waits for it."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from carl.cli.repl.conversation import Conversation
from carl.cli.repl.screen import Screen, styled, with_slashes
from carl.runtime import gate
from carl.runtime.operation import Context
from carl.runtime.settings import setting
from carl_core.redaction import excerpt

BETWEEN_STARTS = 3
FROM_BEFORE = (
    "Some notes were left when nothing worked the queue, so it isn't worked unasked. "
    "Read them with `/queue list`; then `/heartbeat start`, or `/queue cancel` them."
)
_COLOURS = {"done": "green", "failed": "red", "waiting": "yellow"}


class Beating:
    def __init__(self, conversation: Conversation, screen: Screen, context: Context) -> None:
        self._conversation, self._screen, self._context = conversation, screen, context
        self._opened = self._since = time.time()
        self._started = 0.0
        self._told: dict[str, tuple[str, str]] = {}
        self._greeted = self._was_stopped = False
        self._looking = threading.Lock()

    def look(self, counts: Mapping[str, int], *, leaving: bool) -> None:
        with self._looking:
            is_on = setting("repl_heartbeat", self._context.cwd) == "on"
            self._screen.starts_heartbeats = is_on and not self._was_stopped
            if any(counts.values()):
                self._look(counts, leaving)

    def _look(self, counts: Mapping[str, int], leaving: bool) -> None:
        if not self._greeted and (waiting := counts["waiting"]):
            notes = f"{waiting} note{'s are' if waiting > 1 else ' is'}"
            self._screen.tell(f"{notes} waiting. `/queue list` says for what.", "yellow")
        self._greeted = True
        self._show_results()
        is_open = counts["queued"] + counts["processing"] + counts["waiting"]
        if is_open and self._screen.starts_heartbeats:
            self._start_if_due(leaving)
        if leaving and gate.run("heartbeat.status", {}, self._context)["running"]:
            self._screen.tell(
                "The heartbeat goes on with the queue. `carl heartbeat stop` ends it."
            )

    def _show_results(self) -> None:
        # A note is stamped before its transaction ends, so the two looks overlap.
        since, self._since = max(self._opened, self._since - 5), time.time()
        for note in gate.run("queue.list", {"since": since}, self._context):
            said = note["status"], (note["result"] or {}).get("summary", "")
            if self._told.get(note["id"]) != said and note["status"] in _COLOURS:
                self._tell(note, said[1])
            self._told[note["id"]] = said

    def _tell(self, note: dict[str, Any], summary: str) -> None:
        id, status = note["id"][:8], note["status"]
        hint = with_slashes(note["hint"] or f"`carl queue show {id}` has the evidence.")
        body = styled(f" {' '.join(excerpt(summary, 600).split())} ") + styled(hint, "dim")
        heading = styled(f"Note {id}: {status}.", _COLOURS[status])
        self._screen.write(self._screen.wrapped(heading + body, indent=2))

    def _start_if_due(self, leaving: bool) -> None:
        context, choice = self._context, self._conversation.choice
        if time.time() - self._started < BETWEEN_STARTS and not leaving:
            return
        found = gate.run("heartbeat.status", {"provider": choice["provider"]}, context)
        self._was_stopped = (found["stopped_at"] or 0) > self._opened
        if found["running"] or not found["due"] or self._was_stopped:
            return
        if found["from_before"]:
            self._was_stopped = True
            self._screen.tell(FROM_BEFORE, "yellow")
            return
        if not self._started:
            self._screen.say(
                "Working the queue in the background. /heartbeat stop ends that.", "dim"
            )
        self._started = time.time()
        gate.run("heartbeat.start", {"until_empty": True, **choice}, context)
