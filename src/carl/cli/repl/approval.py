"""A request for approval, put to the person."""

import re
from queue import Empty, SimpleQueue
from typing import Any

from carl.cli.repl.jobs import Job, as_person
from carl.runtime import gate
from carl.runtime.operation import Answer
from carl_core.errors import CarlError

USUAL_MINUTES = 30
MOST_MINUTES = 24 * 60
_ALLOW = re.compile(r"a(?: *([-+]?\d*\.?\d+) *(?:m|mins?|minutes?)?)?", re.IGNORECASE)


class Question:
    def __init__(self, request: dict[str, Any], job: Job) -> None:
        self._request, self._job = request, job
        self._trains = any(use["effect"] == "train" for use in request["uses"])
        self._replies: SimpleQueue[str] = SimpleQueue()
        self._open = True
        self.posed = False
        """The prompt now stands for this question. A line begun earlier is never its answer."""

    @property
    def choices(self) -> str:
        allow = f"a approves, and allows {USUAL_MINUTES} minutes of training (a 10 allows 10).\n"
        return f"\n{allow * self._trains}y approves. n rejects. Other text rejects, and tells why."

    def show(self) -> None:
        from carl.cli.views.access import VIEWS

        screen, request = self._job.screen, self._request
        if request["operation"] == "train":
            # The agent's runs are all detached, whatever it asked for.
            request = request | {"chosen": [it for it in request["chosen"] if it != "detach"]}
        screen.say("\nThe agent asks to run this:", "bold")
        for part in VIEWS["approval.approve"](request, {}):
            screen.write(screen.drawn(part))

    def objection(self, line: str) -> str | None:
        """Why a line that was meant as an answer is none."""
        if not (allow := _ALLOW.fullmatch(line)):
            return None
        if not self._trains:
            return "`a` is only for training. Answer y or n."
        if not 0 < float(allow[1] or USUAL_MINUTES) <= MOST_MINUTES:
            return f"The minutes must be above 0, and at most {MOST_MINUTES}. y is for just this."
        return None

    def withdraw(self) -> None:
        """Left open, it could be approved later, when nobody expects it to run."""
        if not self._open:
            return
        self._open = False
        no = {"request": self._request["id"], "comment": "They left the question unanswered."}
        try:
            gate.run("approval.reject", no, as_person(self._job.context.cwd))
        except CarlError as error:
            self._job.screen.fault(error)

    def reply(self, line: str) -> None:
        self.posed = False
        self._replies.put(line)

    def wait(self) -> Answer:
        while True:
            self._job.context.poll()
            try:
                return self._meaning(self._replies.get(timeout=0.05))
            except Empty:
                continue

    def _meaning(self, line: str) -> Answer:
        screen, self._open = self._job.screen, False
        allow = self._trains and _ALLOW.fullmatch(line)
        if allow or line.lower() in ("y", "yes"):
            screen.say("Approved.", "green")
            if allow:
                self._allow(float(allow[1] or USUAL_MINUTES))
            return Answer(True, tokens=())
        return Answer(False, None if line.lower() in ("n", "no") else line, tokens=())

    def _allow(self, minutes: float) -> None:
        grant = {"session": self._request["session"], "purposes": ["train"], "minutes": minutes}
        try:
            gate.run("allowance.grant", grant, as_person(self._job.context.cwd))
        except CarlError as error:
            self._job.screen.fault(error)
        else:
            self._job.screen.say(f"This session may train for {minutes:g} minutes more, unasked.")
