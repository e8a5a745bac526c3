"""The status bar, kept fresh by a thread that starts once the prompt is drawn."""

import threading
from pathlib import Path
from typing import Any

from carl.cli.repl.beating import Beating
from carl.cli.repl.conversation import Conversation
from carl.cli.repl.jobs import as_person
from carl.cli.repl.screen import Screen
from carl.cli.repl.warming import warm
from carl.cli.terminal import safe
from carl.runtime import gate
from carl_core.errors import as_carl_error

POLL_SECONDS = 1.5


class Status:
    def __init__(self, conversation: Conversation, screen: Screen, cwd: Path) -> None:
        self._conversation, self._screen = conversation, screen
        self._context = as_person(cwd)
        self._context.emit = lambda event: self._warn(event.message)
        self._found: dict[str, Any] = {}
        self._notes: dict[str, int] = {}
        self._failed = False
        self._beating = Beating(conversation, screen, self._context)
        self._warned: set[str] = set()
        self._stale = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    @property
    def live_runs(self) -> list[dict[str, Any]]:
        return [*self._found.get("live_runs", ())]

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def look(self) -> None:
        try:
            self._notes = gate.run("queue.status", {}, self._context)
            self._found = gate.run("status", self._conversation.choice, self._context)
        except Exception as cause:  # noqa: BLE001 - it is shown, once
            self._warn_of(cause)
            self._failed = True
        else:
            self._failed = False

    def parting(self) -> None:
        self.look()
        for id in (run["run_id"] for run in self.live_runs):
            self._screen.tell(f"Run {id} goes on. `carl run wait {id}` watches it.")
        if any(self._notes.get(state) for state in ("queued", "processing")):
            self._see_to_notes(leaving=True)

    def _see_to_notes(self, *, leaving: bool = False) -> None:
        if self._failed:
            return
        try:
            self._beating.look(self._notes, leaving=leaving)
        except Exception as cause:  # noqa: BLE001 - it is shown, once
            self._warn_of(cause)
            self._failed = True

    def refresh(self) -> None:
        self._stale.set()

    def line(self, width: int) -> str:
        usage, found = self._conversation.usage, self._found
        cost = usage.get("cost_usd", "0")
        parts = ["cost unknown" if cost is None else f"${float(cost):.{4 if usage else 2}f}"]
        if self._conversation.budget and cost is not None:
            parts[0] += f" of ${self._conversation.budget.removeprefix('$')}"
        if "window" in usage:
            parts.append(f"context {usage['context_tokens'] / usage['window']:.0%}")
        parts.append(f"queue {self._notes.get('queued', 0)}")
        for state, word in (("processing", "working"), ("waiting", "waiting")):
            parts += [f"{count} {word}"] if (count := self._notes.get(state)) else []
        for run in self.live_runs[:1]:
            steps = f" {run['step']}/{run['total_steps']}" * bool(run["total_steps"])
            more = f" +{len(self.live_runs) - 1}" * (len(self.live_runs) > 1)
            parts.append(f"run {run['run_id'][:8]}{steps}{more}")
        model = found.get("model") or (found.get("provider") and self._conversation.model)
        model = safe(model or found.get("provider") or ("no model" if found else "..."))
        # The name gives way first: it is the one part that doesn't change.
        room = width - len(" · ".join(parts)) - 4
        shown = model if len(model) <= room else f"…{model[1 - room :]}" * (room > 6)
        return " · ".join(filter(None, [shown, *parts]))

    def _follow(self) -> None:
        warmed: set[str | None] = set()
        while True:
            self._stale.clear()
            before = self._found, self._notes
            self.look()
            self._see_to_notes()
            if before != (self._found, self._notes):
                self._screen.wake()
            if (provider := self._found.get("provider")) not in warmed:
                warmed.add(provider)
                threading.Thread(target=self._warm, args=(provider,), daemon=True).start()
            # A poll that fails leaves a step, so the next waits until something is typed.
            self._stale.wait(None if self._failed else POLL_SECONDS)

    def _warm(self, provider: str | None) -> None:
        try:
            warm(provider)
        except Exception as cause:  # noqa: BLE001 - it is shown, once
            self._warn_of(cause)

    def _warn_of(self, cause: Exception) -> None:
        error = as_carl_error(cause)
        self._warn(f"{error.message} {error.hint or ''}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._screen.warn(message)
