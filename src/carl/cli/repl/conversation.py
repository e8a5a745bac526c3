"""The session that the REPL is in, and its turns."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from carl.cli.repl.jobs import Job
from carl.cli.repl.screen import Screen
from carl.runtime.operation import Event
from carl_core.errors import CarlError
from carl_core.redaction import excerpt, mask

LONGEST_OUTPUT, LONGEST_ATTACHED = 6000, 16000
NO_PROVIDER = """\
There is no chat model yet, so that wasn't sent. The up arrow brings it back.
  /init                    choose Anthropic, OpenAI, OpenRouter or a server
  /model --provider local  run a small model here, with no account
  ANTHROPIC_API_KEY        or OPENAI_API_KEY: set it, and start CARL again
Every /command works without one. /help lists them."""


class Conversation:
    def __init__(self, options: dict[str, Any]) -> None:
        self.choice = {key: options.get(key) for key in ("provider", "model")}
        self.budget = options.get("max_budget_usd")
        self._minutes = options.get("allow_minutes")
        self.model: str | None = None
        """As the provider named it."""
        self._unseen: deque[str] = deque()
        self.start_anew()

    def start_anew(self) -> None:
        self.session: str | None = None
        self.usage: dict[str, Any] = {}
        self._unseen.clear()

    def note(self, command: str, output: str) -> None:
        """So that "why did that fail?" makes sense to the model."""
        shown = mask(output)
        if len(shown) > LONGEST_OUTPUT:
            shown = f"{shown[: LONGEST_OUTPUT // 2]}\n[...]\n{shown[-LONGEST_OUTPUT // 2 :]}"
        self._unseen.append(f"The person ran {excerpt(command, 300)}, which printed:\n{shown}")
        while sum(map(len, [*self._unseen])) > LONGEST_ATTACHED:
            self._unseen.popleft()

    def turn(self, job: Job, prompt: str | None, **more: Any) -> None:
        attached, before = [*self._unseen], self.session
        arguments = {"prompt": prompt, "session": before, "attach": "\n\n".join(attached) or None}
        arguments |= self.choice | {"max_budget_usd": self.budget, "allow_minutes": self._minutes}
        try:
            with self._following(job, len(attached)):
                job.run("ask", arguments | more)
        except CarlError as error:
            self.session = str(error.context.get("session") or "") or before
            if error.code == "carl.llm.no_provider":
                job.screen.say(NO_PROVIDER)
                return
            if error.code in ("carl.session.not_found", "carl.session.damaged"):
                self.start_anew()
                error.hint = f"{error.hint} The next message starts a new session."
            raise

    def compact(self, job: Job) -> Any:
        arguments = self.choice | {"session": self.session, "max_budget_usd": self.budget}
        with self._following(job, attached=0):
            return job.run("session.compact", arguments)

    @contextmanager
    def _following(self, job: Job, attached: int) -> Iterator[None]:
        def follow(event: Event) -> None:
            if event.kind == "session":
                self.session, self.model = event.data["session"], event.data["model"]
                self._minutes = None
                for _ in range(min(attached, len(self._unseen))):
                    self._unseen.popleft()
            elif event.kind == "usage":
                self.usage = event.data
            show(event)

        show, job.context.emit = job.context.emit, follow
        try:
            yield
        finally:
            job.context.emit = show

    def resume(self, found: dict[str, Any], screen: Screen) -> None:
        from carl.cli.repl.recap import recap

        self.start_anew()
        self.session, self.usage = found["id"], found["cost"]
        if not any(self.choice.values()):
            self.choice = found["chosen"]
        recap(found, screen)
