"""CARL's own agent at one task. CARL_HOME and the working folder are the scratch ones by now."""

import json
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from carl.agent import conditions, sessions
from carl.agent.chatting import ENDINGS
from carl.agent.intent import classify
from carl.autonomy import desk, leases
from carl.autonomy.sitting import Sitting
from carl.autonomy.suite import outage
from carl.autonomy.suite.attempt import NOTE_TURNS, Attempt, Caps
from carl.autonomy.suite.task import Task
from carl.llm.types import CONTEXT_OVERFLOW
from carl.runtime import gate, trace, trust
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError, as_carl_error
from carl_core.redaction import excerpt, mask_all

_THE_AGENTS_OWN = {
    conditions.OUT_OF_TURNS: "turns",
    "carl.budget.cap_exceeded": "dollars",
    CONTEXT_OVERFLOW: "window",
    "carl.queue.replanned": "gave_up",
    "carl.queue.impossible": "gave_up",
    "carl.queue.waiting": "waiting",
}
"""Any other error says nothing about the agent."""


@dataclass
class Playing:
    task: Task
    caps: Caps
    without: frozenset[str]
    context: Context
    texts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._attempt, self._project = Attempt(), self.context.cwd

    def play(self) -> Attempt:
        trust.acknowledge(self._project)
        self._arrange_outage()
        turns = self.caps.turns * (NOTE_TURNS if self.task.is_note else 1)
        held_to = conditions.Conditions(
            self.without, self.caps.reply_tokens, turns, texts=self.texts
        )
        clock = threading.Timer(self.caps.seconds, setattr, (self.context, "stop_requested", True))
        began = time.monotonic()
        clock.start()
        try:
            with conditions.imposed(held_to):
                (self._as_note if self.task.is_note else self._as_chat)()
        except Exception as cause:  # noqa: BLE001 - it is how the attempt ended
            self._ended_by(as_carl_error(cause))
        finally:
            clock.cancel()
        self._attempt.seconds = time.monotonic() - began
        self._apply_the_copy()
        self._read_the_records()
        return self._attempt

    def _person(self, name: str, /, **arguments: Any) -> Any:
        return gate.run(name, arguments, Context(self._project, tokens=()))

    def _arrange_outage(self) -> None:
        if not (down := self.task.outage):
            return
        command = json.dumps(
            [sys.executable, "-IS", outage.__file__, down.lasts], ensure_ascii=False
        )
        hooks = (f'[[before]]\ntool = "{it}"\ncommand = {command}\n' for it in down.operations)
        (user_state() / "hooks.toml").write_text("".join(hooks), encoding="utf-8")

    def _allow_tests(self, session: str) -> None:
        """And no training, which no task needs."""
        self._person("identity.issue", name="suite", can=["file.list"], session=session)
        minutes = self.caps.seconds / 60 + 1
        self._person("allowance.grant", session=session, purposes=["exec"], minutes=minutes)

    def _as_chat(self) -> None:
        prompt, project = self.task.prompt, self._project
        session = sessions.create(project, project, classify(prompt), self.task.name).id
        self._allow_tests(session)
        asked = {"prompt": prompt, "session": session, "max_budget_usd": f"{self.caps.usd:f}"}
        result = gate.run("ask", asked, self.context)
        self._attempt.reply, self._attempt.stop = result["answer"], result["stop"]
        self._attempt.why = ENDINGS[result["stop"]][1]

    def _as_note(self) -> None:
        """Here rather than under a heartbeat, whose new process would load a local model again."""
        cap = f"{self.caps.usd:f}"
        id = self._person("queue.add", text=self.task.prompt, max_budget_usd=cap, ask_first=True)[
            "id"
        ]
        self._allow_tests(id)
        with transaction() as db:
            note = leases.claim(db, self._project.as_uri(), "suite")
        assert note
        desk.prepare(note)
        Sitting(note, self.context, {}, lambda text: (), lambda event: None).sit()
        self._attempt.ledgers = desk.work_of(note).get("shown")
        outcome = desk.events(note)[0][-1].data
        if outcome["status"] == "done":
            self._attempt.reply = outcome["result"]["report"] or ""
        elif waiting := outcome.get("waiting"):
            if waiting["for"] == "provider":
                raise CarlError("carl.llm.failed", waiting["message"], waiting["hint"])
            asked = excerpt(waiting["message"], 120)
            raise CarlError("carl.queue.waiting", f"It stopped for an {waiting['for']}: {asked}")
        else:
            self.context.poll()
            raise CarlError(**outcome["error"])

    def _ended_by(self, error: CarlError) -> None:
        attempt = self._attempt
        if self.context.stop_requested:
            attempt.stop, attempt.why = "time", f"It used up its {self.caps.seconds:g} seconds."
        elif error.code in _THE_AGENTS_OWN:
            attempt.stop, attempt.why = _THE_AGENTS_OWN[error.code], error.message
        else:
            attempt.stop, attempt.error = "error", mask_all(error.to_dict())

    def _apply_the_copy(self) -> None:
        """As the person would, and verified or not, so that an edited test is seen."""
        newest = next((each for each in self._person("code.list") if each["changed"]), None)
        try:
            if newest:
                self._person("code.apply", copy=newest["copy"])
        except CarlError as error:
            # It has edited the same lines in the project too, which is then what is judged.
            self.context.warn_of(error)

    def _read_the_records(self) -> None:
        folders = (user_state() / "sessions").glob("[0-9a-f]*")
        held = sorted((sessions.load(it.name) for it in folders), key=lambda it: it.record.created)
        self._attempt.charges = [charge for each in held for charge in each.charges]
        self._attempt.conversations = [
            [message.to_dict() | {"native": None} for message in each.transcript] for each in held
        ]
        self._attempt.steps = [
            step.to_dict()
            for step in trace.steps()
            if step.action == "code.apply"
            or (step.actor.startswith("agent:") and step.details.get("uses"))
        ]
