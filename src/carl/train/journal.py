"""What a run says as it goes. It reaches both the run's folder and whoever is watching."""

from typing import Any

from carl.runtime.operation import Context, Event
from carl.runtime.runs import Run


class Journal:
    def __init__(self, run: Run, context: Context) -> None:
        self.run = run
        self._context = context
        self._warnings: list[dict[str, str]] = run.read()["warnings"]

    def say(self, kind: str, message: str, **data: Any) -> None:
        event = Event(kind, message, data)
        self.run.log(event)
        self._context.emit(event)

    def warn(self, code: str, message: str) -> None:
        if (warning := {"code": code, "message": message}) not in self._warnings:
            self._warnings.append(warning)
            self.run.update(warnings=self._warnings)
            self.say("warning", message, code=code)

    def warn_once(self, code: str, message: str) -> None:
        if all(warning["code"] != code for warning in self._warnings):
            self.warn(code, message)

    def stop_requested(self) -> bool:
        return self._context.stop_requested or self.run.stop_requested()
