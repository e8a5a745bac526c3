"""The chat loop, for a task that ends with a form and can be taken up again after a crash."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

from carl.agent.loop import INTERRUPTED, Agent
from carl.agent.toolbox import Action, Result, Toolbox, parse_arguments
from carl.agent.trajectories import keeping
from carl.agent.watchdog import watched
from carl.autonomy.notes import Note
from carl.autonomy.once import once, trained_alike
from carl.autonomy.waiting import as_waiting
from carl.autonomy.workers.forms import Filled, Form
from carl.llm.types import Message, Reply, ToolCall, Usage
from carl.runtime import gate, index
from carl_core.errors import CarlError, Refused

MOST_REMINDERS = 2
CHECKED_FORM = "report"
RECIPES = "*recipe*.yaml"
NOT_THE_WORKERS_FAULT = (
    *("carl.database.", "carl.ledger.", "carl.identity.revoked", "carl.identity.expired"),
)


@dataclass(kw_only=True)
class WorkersToolbox(Toolbox):
    note: Note
    form: Form
    call_id: Callable[[], str]
    """Of the call that is next to be answered."""

    def understand(self, call: ToolCall, *, cut_off: bool) -> Action:
        if call.name != self.form.name:
            return super().understand(call, cut_off=cut_off)
        self.form.check(given := parse_arguments(call.arguments, cut_off))
        return Action(call.id, call.name, given)

    def perform(self, action: Action) -> Result:
        if action.name == self.form.name:
            return Result("ok", "Received.")
        result = super().perform(action)
        # The call stays open, and is made again when the note goes on.
        if (error := result.error) and _halts_the_note(error):
            raise error
        return result

    def _call(self, action: Action, result: Result) -> Any:
        if action.name == "train" and (
            run := trained_alike(self.note, action.arguments, self.agent)
        ):
            result.notes.append("This note has trained just that, so here is that run again.")
            return self._through_gate("run.show", {"run": run}, result)
        # The tuner's own chat model would spend outside the note's cap.
        alone = {"provider": "none"} if action.name == "research.tune" else {}
        return self._through_gate(action.name, action.arguments | alone, result)

    def _run(self, name: str, arguments: dict[str, Any], checks: Sequence[gate.Check]) -> Any:
        caller = replace(self.agent, call_id=self.call_id())
        # Long work has the note's own limit, and its process ends with the note's.
        is_long = index.load(name).stops_safely
        work = partial(once, self.note, name, arguments, checks=checks)
        silence = None if is_long else self.timeout
        return watched(work, caller, self.turn, silence, stops_safely=is_long).value


def edits_only_recipes(request: gate.Request) -> None:
    """Unattended, the person's data, config and code are changed only in a copy."""
    names = [use.path.name for use in request.uses if use.path]
    if request.name == "file.edit" and not all(fnmatch(each, RECIPES) for each in names):
        message = f"A worker edits no file but a curation recipe, named as {RECIPES}."
        raise Refused("carl.gate.capability", message, "Write to a new file with your own tools.")


def _halts_the_note(error: CarlError) -> bool:
    waits = as_waiting(error, provider_too=False) is not None
    return waits or error.code.startswith(NOT_THE_WORKERS_FAULT)


@dataclass
class Worker(Agent):
    toolbox: WorkersToolbox

    def work(self, brief: str) -> Filled | None:
        """None if it stops without filling in its form."""
        with keeping.turn(self, self.toolbox.note.id) as kept:
            stop, filled = self._go_on_to_the_form(brief), self._filled()
            kept.stop = stop if filled is None else "done"
            kept.unchecked = filled is not None and self.toolbox.form.name == CHECKED_FORM
        return filled

    def _go_on_to_the_form(self, brief: str) -> str:
        if not self.session.transcript:
            self.session.add(Message("user", brief))
        form = self.toolbox.form.name
        while self._filled() is None:
            last = self.session.transcript[-1]
            if last.role == "assistant" and not last.calls:
                if self._times_it_only_talked() > MOST_REMINDERS:
                    return "no_report"
                self.session.add(Message("user", f"Go on. Only a call of {form} ends the task."))
            if (stop := self.go_on()) not in ("done", "empty", "length"):
                return stop
        return "done"

    def _filled(self) -> Filled | None:
        form, calls = self.toolbox.form, list[ToolCall]()
        for message in self.session.transcript:
            if message.role != "tool":
                calls = [*message.calls]
            elif (call := calls.pop(0)).name == form.name and not message.is_error:
                return form.read(call.arguments)
        return None

    def _times_it_only_talked(self) -> int:
        replies = (each for each in self.session.transcript if each.role == "assistant")
        return sum(not (each.calls or each.text.endswith(INTERRUPTED)) for each in replies)

    def _reply(self) -> Reply:
        if calls := self.open_calls():
            return Reply(Message("assistant", calls=calls), "tools", Usage())
        if self._filled() is not None:
            return Reply(Message("assistant", "Reported."), "end", Usage())
        return super()._reply()

    def answer_open_calls(self, text: str) -> None:
        # Told that it wasn't run, the model would make a call anew that is half done.
        if not self.context.stop_requested:
            super().answer_open_calls(text)
