"""Turns of the chat agent, through the gate, as the REPL takes them."""

import json
from dataclasses import dataclass, field

from carl.runtime import gate
from carl.runtime.operation import Context


@dataclass
class Chat:
    answer: object = None
    """What the person says to a request for approval."""
    on_event: object = None
    session: str | None = None
    events: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    def __call__(self, prompt="Go on.", **arguments):
        self.context = Context(emit=self._emit, ask=self._ask)
        return gate.run(
            "ask", {"prompt": prompt, "session": self.session, **arguments}, self.context
        )

    def _emit(self, event):
        self.events.append(event)
        if event.kind == "session":
            self.session = event.data["session"]
        if self.on_event:
            self.on_event(event)

    def _ask(self, request):
        self.requests.append(request)
        return self.answer

    def of_kind(self, kind):
        return [event for event in self.events if event.kind == kind]

    @property
    def warnings(self):
        return [event.data["code"] for event in self.of_kind("warning")]


def results(body):
    """The texts of the tools' results in a request of either protocol."""
    found = []
    for message in body["messages"]:
        if message["role"] == "tool":
            found.append(message["content"])
        elif isinstance(message.get("content"), list):
            blocks = [it["content"] for it in message["content"] if it["type"] == "tool_result"]
            found += [it if isinstance(it, str) else it[0]["text"] for it in blocks]
    return found


def last_result(provider):
    return json.JSONDecoder().raw_decode(results(provider.requests[-1])[-1])[0]


def is_summary(body):
    return not body.get("tools")
