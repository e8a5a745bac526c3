"""A Hugging Face model in this process. It needs no account, and costs nothing."""

import json
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from carl.llm import markup
from carl.llm.backend import Call, Facts
from carl.llm.choosing import Choice
from carl.llm.history import alternating, as_function
from carl.llm.prices import FREE
from carl.llm.types import CONTEXT_OVERFLOW, Message, Reply, Request, Tool, ToolCall, Usage
from carl.llm.waiting import wait_for
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource, find_model
from carl.runtime.operation import Context, Event
from carl.runtime.settings import setting
from carl_core.errors import CarlError

if TYPE_CHECKING:
    from carl.engine.speaker import Speaker

WINDOW = 16_384
"""Unless it is set: a longer conversation is slow on a laptop, and small models lose track."""
PROBE = Tool("probe", "Does nothing.", {"type": "object", "properties": {"a": {"type": "string"}}})

_loaded: dict[tuple[ModelSource, str], "Speaker"] = {}
"""The last model used, so that the next turn starts at once."""
_one_at_a_time = threading.Lock()


def open_local(context: Context, choice: Choice) -> "Local":
    require_extra("train")
    source = find_model(context.cwd, str(choice.model), context.warn_of)
    key = (source, setting("device", context.cwd))
    if key not in _loaded:
        context.emit(Event("activity", f"Loading {source.name}"))

    def load(_: object) -> Local:
        from carl.engine.speaker import Speaker

        with _one_at_a_time:
            if key not in _loaded:
                _loaded.clear()
                _loaded[key] = Speaker(*key)
            return Local(_loaded[key], source.name, choice.window or WINDOW)

    return wait_for(load, context.poll)


class Local:
    def __init__(self, speaker: "Speaker", name: str, window: int) -> None:
        self._speaker = speaker
        self.facts = Facts("local", name, min(window, speaker.chat.context), FREE, sees=False)
        # Whatever the template writes for a call is what the model was taught to write.
        made = ToolCall("", PROBE.name, '{"a": "b"}')
        turns = _turns("", [Message("user", "Hi"), Message("assistant", calls=(made,))])
        written = speaker.chat.written_call(turns, [as_function(PROBE)])
        self.facts.calls_tools = markup.parse(written or "", [PROBE])[1] == (made,)
        if written:
            self.facts.why_not = "it writes calls in a form that CARL can't read"

    def hang_up(self) -> None:
        """There is nothing to close: the model stops by itself, at its next layer."""

    def answer(self, request: Request, call: Call) -> Reply:
        with _one_at_a_time:
            call.poll()
            raw, finished = self._generate(request, call)
        text, calls = markup.parse(raw, request.tools)
        call.say(text.removeprefix(markup.visible(raw, request.tools)))
        stop: Any = "length" if not finished else "tools" if calls else "end"
        return Reply(Message("assistant", text, calls), stop, Usage())

    def _generate(self, request: Request, call: Call) -> tuple[str, bool]:
        speaker, chat = self._speaker, self._speaker.chat
        tools = [as_function(each) for each in request.tools]
        prompt = chat.asking(_turns(request.system, request.messages), tools or None)
        if (room := self.facts.window - len(prompt)) < min(request.max_tokens, 16):
            raise CarlError(
                CONTEXT_OVERFLOW,
                f"The prompt has {len(prompt)} tokens, and the window {self.facts.window}.",
                "Start a new session, or raise context_window.",
            )
        # A template may open the model's thinking for it.
        opening = markup.THINK * chat.verbatim(prompt[-8:]).rstrip().endswith(markup.THINK)
        reused, raw, shown = speaker.keep_start_of(prompt), "", 0
        call.billable, call.usage = True, Usage(len(prompt) - reused, 0, reused)
        # The count is exact at every token, so there is nothing to guess at after an interrupt.
        call.usage_is_final = True
        tokens: list[int] = []
        for token in speaker.continuation(prompt, min(room, request.max_tokens), call.poll):
            tokens.append(token)
            call.usage = Usage(len(prompt) - reused, len(tokens), reused)
            if token in chat.stop_ids:
                return raw, True
            raw = opening + chat.verbatim(tokens)
            if piece := markup.visible(raw, request.tools)[shown:]:
                call.say(piece)
                shown += len(piece)
        return raw, False


def _turns(system: str, messages: Sequence[Message]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    made: dict[str | None, dict[str, str]] = {}
    for message in alternating(messages):
        turn: dict[str, Any] = {"role": message.role, "content": message.text}
        for call in message.calls:
            # Mistral's templates take only ids of nine letters and digits.
            id = f"{len(made):09}"
            made[call.id] = {"tool_call_id": id, "name": call.name}
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            turn.setdefault("tool_calls", []).append(
                {"id": id, "type": "function", "function": function}
            )
        turns.append(turn | made.get(message.call_id, {}))
    return turns
