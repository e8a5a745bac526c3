"""A turn: ask the model, run its calls, and go round until it answers."""

from dataclasses import dataclass, replace
from typing import Literal

from carl.agent import conditions, seeing
from carl.agent.catalogue import is_for_the_computer
from carl.agent.compaction import Window
from carl.agent.ruts import Ruts
from carl.agent.sessions import Session
from carl.agent.toolbox import Result, Toolbox
from carl.llm import costs
from carl.llm.types import CONTEXT_OVERFLOW, Message, Model, Reply, Request, ToolCall
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError
from carl_core.steps import SchemaError

MOST_ROUNDS = 500
MOST_OVERFLOWS = 3
LONGEST_REPLY = 16000
INTERRUPTED = "\n\n[interrupted]"
NO_REPLY = "[no reply]"
UNANSWERED = "Interrupted before a result was saved. It may have run in part: look before retrying."
NOT_RUN = "Not run: the turn had ended."
HALTED = "Not executed: an earlier computer action in this turn failed."
"""The words are those of Anthropic's API."""

Stop = Literal["done", "empty", "length", "refusal", "denials", "repeating", "stuck", "rounds"]


@dataclass
class Agent:
    model: Model
    system: str
    toolbox: Toolbox
    session: Session
    context: Context

    def __post_init__(self) -> None:
        self.window = Window(self.model, self.system, self.toolbox.catalogue.tools, self.context)

    def turn(self, prompt: str) -> Stop:
        self.answer_open_calls(UNANSWERED)
        self.session.add(Message("user", prompt))
        return self.go_on()

    def go_on(self) -> Stop:
        ruts = Ruts()
        for _ in range(MOST_ROUNDS):
            reply = self._reply()
            if reply.stop == "refusal":
                self.answer_open_calls(NOT_RUN)
                return "refusal"
            if not reply.message.calls and reply.stop != "pause":
                ended: Stop = "done" if reply.message.text.strip() else "empty"
                return "length" if reply.stop == "length" else ended
            if reply.message.calls and (stop := self._act(reply, ruts)):
                self.answer_open_calls(NOT_RUN)
                return stop
        return "rounds"

    def _reply(self) -> Reply:
        self.context.poll()
        conditions.current().take_turn()
        if self.window.is_full(self.session):
            self.window.compact(self.session)
        overflows = 0
        while True:
            try:
                return self._ask_model()
            except CarlError as error:
                # Our count is an estimate, and the provider's is the one that holds.
                overflows += 1
                may_retry = error.code == CONTEXT_OVERFLOW and overflows <= MOST_OVERFLOWS
                if not (may_retry and self.window.compact(self.session)):
                    raise

    def _ask_model(self) -> Reply:
        longest = min(conditions.current().longest_reply or LONGEST_REPLY, self.model.window // 5)
        tools, said = self.toolbox.catalogue.tools, []

        def pass_on(piece: str) -> None:
            said.append(piece)
            self.context.emit(Event("text", piece))

        self.context.emit(Event("activity", "Thinking"))
        try:
            messages = (*seeing.sent(self.session.id, self.session.messages),)
            request = Request(self.system, messages, tools, longest)
            reply = self.model.complete(request, "turn", pass_on)
        except BaseException:
            # The person has read this much, and may answer it.
            if "".join(said).strip():
                self.session.add(Message("assistant", "".join(said) + INTERRUPTED))
            raise
        if not (reply.message.text.strip() or reply.message.calls):
            # Providers refuse a history with an empty message in it.
            self.session.add(replace(reply.message, text=NO_REPLY, native=None))
        else:
            self.session.add(reply.message, reply.usage.total)
        self.report_usage()
        return reply

    def _act(self, reply: Reply, ruts: Ruts) -> Stop | None:
        calls, results = reply.message.calls, []
        halted = False
        for call in calls:
            if self.context.stop_requested:
                self.answer_open_calls(NOT_RUN)
                self.context.poll()
            if halted and is_for_the_computer(call.name):
                # Text that is typed after a click which missed would land anywhere.
                self.session.add(Message("tool", HALTED, call_id=call.id, is_error=True))
                continue
            result = self._result_of(call, reply.stop == "length" and call is calls[-1], ruts)
            if result is None:
                return "repeating"
            text = self.toolbox.text_of(result)
            answer = Message("tool", text, call_id=call.id, is_error=bool(result.error))
            shown = tuple(seeing.kept(self.session.id, each) for each in result.images)
            self.session.add(replace(answer, images=shown), outcome=result.in_brief())
            halted |= answer.is_error and is_for_the_computer(call.name)
            results.append(result)
        return ruts.after_round(results)

    def _result_of(self, call: ToolCall, cut_off: bool, ruts: Ruts) -> Result | None:
        try:
            action = self.toolbox.understand(call, cut_off=cut_off)
        except SchemaError as error:
            self.context.warn_of(error)
            repeats = ruts.repeats(f"unreadable {call.name}", call.arguments)
            return None if repeats else Result("schema_error", error=error)
        if ruts.repeats(action.name, action.arguments):
            return None
        result = self.toolbox.perform(action)
        result.operation = action.name
        ruts.note(action, result)
        return result

    def answer_open_calls(self, text: str) -> None:
        """A provider refuses a history in which a call has no result."""
        for call in self.open_calls():
            self.session.add(Message("tool", text, call_id=call.id, is_error=True))

    def open_calls(self) -> tuple[ToolCall, ...]:
        messages = self.session.messages
        at = next(
            (at for at in reversed(range(len(messages))) if messages[at].role != "tool"), None
        )
        return messages[at].calls[len(messages) - at - 1 :] if at is not None else ()

    def report_usage(self) -> None:
        used = {"context_tokens": self.window.used(self.session), "window": self.model.window}
        self.context.emit(Event("usage", "", costs.summary(self.session.charges) | used))
