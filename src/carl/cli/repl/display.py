"""One job's events: lines above the prompt, and a live part just over it."""

from typing import Any, TextIO, cast

from carl.cli.live import Dashboard
from carl.cli.narration import Narrator, call_line
from carl.cli.repl.markdown import Answer
from carl.cli.repl.screen import Lines, Screen, called, styled, with_slashes
from carl.cli.wording import log_line
from carl.runtime.operation import Context, Event
from carl_core.errors import as_carl_error
from carl_core.redaction import excerpt

WORTH_SEEING = (
    "data.check",
    "data.curate",
    "train",
    "demo",
    "run.wait",
    "eval.",
    "file.edit",
    "file.write",
    "hypothesize",
)


class Display:
    def __init__(self, screen: Screen, context: Context) -> None:
        self._screen, self._narrator = screen, Narrator()
        self._dashboard, self._answer = Dashboard(context, "Working"), Answer(screen)
        self._after_text = True
        self._tokens = Lines(screen, trusted=True)

    @property
    def tokens(self) -> TextIO:
        """For an answer that is no Markdown."""
        return cast("TextIO", self._tokens)

    def take(self, event: Event) -> None:
        if event.kind == "text":
            self._after_text = True
            self._dashboard.take(Event("activity", "Writing"))
            self._answer.add(event.message)
            return
        if event.kind in ("usage", "session", "token"):
            return
        if event.kind == "no_heartbeat" and self._screen.starts_heartbeats:
            return
        self._answer.finish()
        if (run := event.data.get("watching")) and run != self._screen.watched.get(self):
            self._screen.watched[self] = run
            self._dashboard.take(Event("activity", f"Waiting for run {run}"))
        if event.kind in ("step", "activity", "tool_result"):
            self._dashboard.take(event)
        if event.kind == "tool_call":
            self._called(event.data)
        elif event.kind == "tool_result":
            self._returned(event.data)
        elif event.kind == "log":
            self._screen.say(log_line(event.data))
        elif event.kind not in ("step", "activity") and (line := self._narrator.line(event)):
            self._screen.tell(with_slashes(line), "yellow" if event.kind == "warning" else "dim")
        self._screen.wake()

    def finish(self) -> None:
        self._screen.watched.pop(self, None)
        self._answer.finish()
        if self._tokens.unfinished:
            self._tokens.write("\n")

    def live(self, *, asking: bool) -> str:
        parts = [self._answer.unsettled() or self._screen.wrapped(self._tokens.unfinished)]
        parts += [] if asking else [self._screen.drawn(self._dashboard)]
        return "\n".join(filter(None, parts))

    def _called(self, call: dict[str, Any]) -> None:
        gap, self._after_text = "\n" * self._after_text, False
        self._screen.write(gap + self._screen.wrapped(called(call_line(call)), indent=2))
        self._dashboard.take(Event("activity", f"Running {call['name'].replace('.', ' ')}"))

    def _returned(self, call: dict[str, Any]) -> None:
        self._screen.watched.pop(self, None)
        if (error := call["error"]) and error["code"] == "carl.approval.rejected":
            # Its message would only repeat the person's comment.
            self._screen.say("Rejected.", "yellow")
        elif error:
            fault = f"  {call['outcome']}: {excerpt(error['message'], 400)}"
            self._screen.write(self._screen.wrapped(styled(fault, "red"), indent=2))
        elif call["name"].startswith(WORTH_SEEING):
            try:
                shown = self._screen.view(call["name"], call["result"], call["arguments"])
            except Exception as error:  # noqa: BLE001 - the model must still get the result
                self._screen.warn(f"The result can't be shown. {as_carl_error(error).message}")
            else:
                self._screen.write("\n".join(f"  {row}".rstrip() for row in shown.split("\n")))
                self._after_text = True
