"""A request for approval, put to the person."""

import re
from queue import Empty, SimpleQueue
from typing import Any

from carl.cli.repl.jobs import Job, as_person
from carl.runtime import gate
from carl.runtime.operation import Answer
from carl_core.errors import CarlError

USUAL_MINUTES = 30
_ALLOW = re.compile(r"a(?: +(\d+))?", re.IGNORECASE)


class Question:
    def __init__(self, request: dict[str, Any], job: Job) -> None:
        self._request, self._job = request, job
        self._trains = any(use["effect"] == "train" for use in request["uses"])
        self._replies: SimpleQueue[str] = SimpleQueue()
        self.posed = False
        """The prompt now stands for this question. A line begun earlier is never its answer."""

    @property
    def choices(self) -> str:
        allow = f"a approves, and allows {USUAL_MINUTES} minutes of training (a 10 allows 10).\n"
        return f"\n{allow * self._trains}y approves. n rejects. Other text rejects, and tells why."

    def show(self) -> None:
        from carl.cli.views.access import VIEWS

        screen = self._job.screen
        screen.say("\nThe agent asks to run this:", "bold")
        for part in VIEWS["approval.approve"](self._request, {}):
            screen.write(screen.drawn(part))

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
        screen = self._job.screen
        allow = self._trains and _ALLOW.fullmatch(line)
        if allow or line.lower() in ("y", "yes"):
            screen.say("Approved.", "green")
            if allow:
                self._allow(int(allow[1] or USUAL_MINUTES))
            return Answer(True, tokens=())
        screen.say("Rejected.", "yellow")
        return Answer(False, None if line.lower() in ("n", "no") else line, tokens=())

    def _allow(self, minutes: int) -> None:
        grant = {"session": self._request["session"], "purposes": ["train"], "minutes": minutes}
        try:
            gate.run("allowance.grant", grant, as_person(self._job.context.cwd))
        except CarlError as error:
            self._job.screen.fault(error)
        else:
            self._job.screen.say(f"This session may train for {minutes} minutes more, unasked.")
