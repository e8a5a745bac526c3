"""One stretch of work on a note: until it ends, must wait, or is stopped."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any

from carl.autonomy import desk, leases
from carl.autonomy.notes import Note
from carl.autonomy.waiting import PROPOSAL, as_waiting, for_leave
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, Interrupted, Refused, as_carl_error
from carl_core.files import append_line, drop_half_line, locked
from carl_core.redaction import mask, mask_all
from carl_core.retry import Transient

Command = tuple[str, str, dict[str, Any]]
"""As it was typed, its operation, and its arguments."""
Parse = Callable[[str], Sequence[Command]]
Narrate = Callable[[Event], str | None]

QUIET_SECONDS = 10
MAY_PASS = ("carl.database.", "carl.io.", "carl.internal", "carl.ledger.")


@dataclass
class Sitting:
    note: Note
    context: Context
    choice: dict[str, str | None]
    """The provider and the model that the heartbeat was told to use."""
    parse: Parse
    narrate: Narrate
    work: dict[str, Any] = field(default_factory=dict)
    """Its `result` is the note's so far, and its `shown` is for `carl queue show`."""
    _last_said: float = 0
    _writing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cap(self) -> Decimal:
        """On all that the note has cost, earlier tries included."""
        return Decimal(self.note.max_budget_usd) + Decimal(self.work["cost_before"])

    @property
    def spent(self) -> Decimal:
        return Decimal(self.work.get("cost_usd", 0))

    def keep(self, **changes: Any) -> None:
        self.work |= changes
        desk.keep(self.note, self.work)
        for round in changes.get("shown", {}).get("rounds", [])[-1:]:
            self._pass_on_the_verdict(round["session"], round["outcome"])

    def _pass_on_the_verdict(self, session: str, outcome: str) -> None:
        """A worker's trajectory has succeeded only if its report stands the check."""
        from carl.agent.trajectories import blame, keeping

        succeeded = {"checked": True, "tripped": False, "no_progress": False}.get(outcome)
        kind = blame.REPORT_REFUSED if outcome == "tripped" else blame.NO_PROGRESS
        keeping.judge(self.context, self.note.id, session, succeeded, kind)

    def progressed(self) -> None:
        """At once, or a kill just afterwards would count as one more in a row."""
        if self.note.failures:
            with leases.changing(self.note) as held:
                self.note.failures = (held or self.note).failures = 0

    def say(self, message: str) -> None:
        self._log(Event("note", mask(message)))

    def sit(self) -> None:
        # A process whose heartbeat has died may still be saving its run.
        with locked(self.note.folder):
            drop_half_line(self.note.folder / desk.EVENTS)
            self.context.emit = self._hear
            outcome = self._outcome()
            ending = {"lease": self.note.lease, "cost_usd": f"{self.spent:f}"}
            self._log(Event("outcome", "", mask_all(outcome) | ending))

    def _outcome(self) -> dict[str, Any]:
        try:
            self.context.poll()
            self._begin()
            return {"status": "done", "result": self._carry_out() | {"complete": True}}
        except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - it is the outcome
            error, so_far = as_carl_error(cause), {"result": self.work.get("result")}
            if error.code == "carl.internal":
                self._log(Event("traceback", "", {"text": mask(traceback.format_exc())}))
                error.hint = f"The traceback is in {self.note.folder / desk.EVENTS}."
        if self.context.stop_requested:
            return {"status": "stopped", **so_far}
        if waiting := as_waiting(error):
            return {"status": "waiting", "waiting": waiting.described}
        status = "stumbled" if may_pass(error) else "failed"
        return {"status": status, "error": self._explained(error).to_dict(), **so_far}

    def _begin(self) -> None:
        self.work = desk.work_of(self.note)
        if self.work.get("tries") != self.note.tries:
            self.keep(tries=self.note.tries, cost_before=f"{self.spent:f}", identities={})

    def _carry_out(self) -> dict[str, Any]:
        if self.note.proposal and not self.note.reply_to(PROPOSAL):
            # It was cancelled or rejected, and a retry is no approval.
            raise for_leave(self.note.proposal["why"])
        if self.note.kind == "commands":
            from carl.autonomy.commands import carry_out

            return carry_out(self)
        from carl.runtime.extras import require_extra

        require_extra("autonomy")
        from carl.autonomy.supervisor.graph import supervise

        return supervise(self)

    def _explained(self, error: CarlError) -> CarlError:
        retry = f"`carl queue retry {self.note.id[:8]}`"
        if isinstance(error, Interrupted):
            return CarlError(error.code, error.message, f"{retry} goes on from there.")
        if error.code == "carl.budget.cap_exceeded":
            more = ", or with --max-budget-usd more."
            return CarlError(error.code, error.message, f"{retry} gives it as much again{more}")
        if error.code in ("carl.identity.revoked", "carl.identity.expired"):
            whose = self.note.author if self.note.identity else "its supervisor"
            how = error.code.rpartition(".")[2]
            hint = "Add the note yourself." if self.note.identity else f"{retry} makes a new one."
            return Refused(error.code, f"The identity of {whose} is {how}.", hint)
        return error

    def _hear(self, event: Event) -> None:
        passing = event.kind in ("step", "activity")
        if passing and time.monotonic() - self._last_said < QUIET_SECONDS:
            return
        if line := self.narrate(event):
            self._log(Event("activity" if passing else "note", mask(line)))

    def _log(self, event: Event) -> None:
        with self._writing:
            append_line(self.note.folder / desk.EVENTS, asdict(event))
            self._last_said = time.monotonic()


def may_pass(error: CarlError) -> bool:
    return isinstance(error, Transient) or error.code.startswith(MAY_PASS)
