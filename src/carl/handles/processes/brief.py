"""A process that gets no entry in a vault, for a caller that runs thousands and keeps none."""

from contextlib import ExitStack
from typing import Any

from carl.handles.data import opening
from carl.handles.processes import preview
from carl.handles.processes.job import Job
from carl.handles.processes.plan import Plan
from carl.handles.processes.process import Process
from carl.handles.processes.running import POLL_SECONDS, STREAMS
from carl.runtime.operation import Context


class Brief:
    def __init__(self, context: Context, job: Job) -> None:
        self._context = context
        self.plan = Plan(context, job)
        self.plan.check()
        with ExitStack() as stack:
            outputs = [opening.new_file() for _ in STREAMS]
            for path in outputs:
                stack.callback(path.unlink, missing_ok=True)
            self._process = Process(self.plan, {}, outputs, lambda process: None)
            stack.callback(self._process.stop)
            self.close = stack.pop_all().close

    def wait(self) -> dict[str, Any]:
        """Its `status` and `reason`, and a preview of each stream."""
        process = self._process
        while not process.done.wait(POLL_SECONDS):
            self._context.poll()
        streams = zip(STREAMS, preview.of_both(process.outputs), strict=True)
        lost = {"status": "lost", "reason": " ".join(it["message"] for it in process.warnings)}
        return {**(process.ending or lost), **{name: it["preview"] for name, it in streams}}
