"""What a run says as it goes. It reaches both the run's folder and whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from carl.runtime.operation import Context, Event
from carl.runtime.runs import Run, now
from carl_core.errors import CarlError, Interrupted, as_carl_error

RESULT_KEYS = ("run_id", "status", "run_dir", "adapter_dir", "gate", "warnings")


class Journal:
    def __init__(self, run: Run, context: Context) -> None:
        self.run = run
        self.context = context
        self._warnings: list[dict[str, str]] = run.read()["warnings"]

    def say(self, kind: str, message: str, **data: Any) -> None:
        event = Event(kind, message, data)
        self.run.log(event)
        self.context.emit(event)

    def warn(self, code: str, message: str) -> None:
        if (warning := {"code": code, "message": message}) not in self._warnings:
            self._warnings.append(warning)
            self.run.update(warnings=self._warnings)
            self.say("warning", message, code=code)

    def warn_once(self, code: str, message: str) -> None:
        if all(warning["code"] != code for warning in self._warnings):
            self.warn(code, message)

    @contextmanager
    def recording_failure(
        self, advise: Callable[[CarlError], None] = lambda error: None
    ) -> Iterator[None]:
        """Whatever goes wrong inside ends the run. `advise` may add to the error's hint."""
        try:
            yield
        except BaseException as cause:
            error = as_carl_error(cause)
            advise(error)
            status = "interrupted" if isinstance(error, Interrupted) else "failed"
            self.run.log(Event("error", error.message, error.to_dict()))
            self.run.update(status=status, failure=error.to_dict(), finished_at=now())
            record = self.run.read()
            error.context = {key: record[key] for key in RESULT_KEYS}
            if error is cause:
                raise
            raise error from cause

    def stop_requested(self) -> bool:
        return self.context.stop_requested or self.run.stop_requested()
