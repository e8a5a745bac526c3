"""The process in which one model plays its tasks: a line of JSON in for each, and one out.

It is apart because each task has its own CARL_HOME, and lasts so that a model is loaded once.
"""

import json
import os
import signal
import threading
import time
from dataclasses import asdict
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from carl.autonomy.suite.attempt import Attempt, Caps
from carl.autonomy.suite.playing import Playing
from carl.autonomy.suite.tasks import TASKS
from carl.llm import choosing
from carl.runtime.operation import Context
from carl_core import redaction
from carl_core.errors import as_carl_error

TIME_TO_UNWIND = 3


class Stage:
    def __init__(self) -> None:
        self._context = Context(tokens=())
        self._jobs: SimpleQueue[str] = SimpleQueue()
        self._is_warm = False

    def serve(self) -> None:
        # Whatever a library prints mustn't get among the answers.
        answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=self._listen, daemon=True).start()
        while job := self._jobs.get():
            print(json.dumps(asdict(self._attempt(json.loads(job)))), file=answers, flush=True)

    def _listen(self) -> None:
        """The parent closes its end to stop us, and so does its death."""
        for line in os.fdopen(os.dup(0)):
            self._jobs.put(line)
        self._context.stop_requested = True
        self._jobs.put("")
        time.sleep(TIME_TO_UNWIND)
        os._exit(1)

    def _attempt(self, job: dict[str, Any]) -> Attempt:
        task, project = TASKS[job["task"]], Path(job["project"])
        os.environ.update(job["environment"])
        os.chdir(project)
        context = self._context = Context(project, tokens=())
        try:
            redaction.remember_environment()
            self._warm_up(context, for_a_note=task.is_note)
            caps = Caps(**job["caps"] | {"usd": Decimal(job["caps"]["usd"])})
            return Playing(task, caps, frozenset(job["without"]), context, job["texts"]).play()
        except Exception as cause:  # noqa: BLE001 - the parent reports it
            return Attempt(stop="error", error=redaction.mask_all(as_carl_error(cause).to_dict()))

    def _warm_up(self, context: Context, *, for_a_note: bool) -> None:
        """So that no task's time holds the loading of a model or a library."""
        if for_a_note:
            import_module("carl.autonomy.supervisor.graph")
        if not self._is_warm:
            import_module("carl.agent.assembly")
            choosing.connect(context, choosing.require(context))
            self._is_warm = True


if __name__ == "__main__":
    Stage().serve()
