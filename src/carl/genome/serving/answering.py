"""One request, from its text to its choices."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from carl.data.rows import BadRow, Row
from carl.engine.serving.drawing import Drawing
from carl.engine.types import Tokens
from carl.genome.serving.asking import ChatAsked, TextAsked, bad_request
from carl.genome.serving.calling import Call, Calling, is_readable
from carl.genome.serving.loading import Loaded
from carl.genome.serving.prompting import Prompt, Route
from carl_core.errors import CarlError, as_carl_error
from carl_core.steps import new_id

if TYPE_CHECKING:
    from carl.genome.serving.service import Service

LEAST_STINT = 64
REREAD_PER_TOKEN = 8
"""An answer that gives up its seat must read its text again, so a longer one keeps it longer."""
TOO_LONG, STOPPING = "carl.serve.too_long", "carl.serve.stopping"


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    finish_reason: str | None
    calls: Sequence[Call] = ()


News = Choice | CarlError | None
"""More of a choice's text; a failure; or the end."""


class Answer:
    def __init__(
        self,
        service: "Service",
        asked: ChatAsked | TextAsked,
        route: Route,
        recall: str | None,
        tell: Callable[[News], None],
    ) -> None:
        self.id, self.created = f"{'chat' * asked.is_chat}cmpl-{new_id()}", int(time.time())
        self.asked, self.artifact, self.recall = asked, route.adapter, recall
        self.route = route
        self.prompt: Prompt | None = None
        self._service, self._tell = service, tell
        self.is_abandoned = False
        self.finished: dict[int, Choice] = {}
        self.prompt_tokens = self.completion_tokens = 0
        self._drawing: Drawing | None = None
        self._calling: Calling | None = None
        self._sent: dict[int, str] = {}
        self._read: dict[int, int] = {}

    def stint(self, is_crowded: Callable[[], bool]) -> bool:
        try:
            if self._is_wanted():
                with self._service.pager.held(self.artifact) as loaded:
                    self._draw(loaded, is_crowded)
            if self.is_abandoned:
                self._service.count("abandoned")
            elif self._drawing and self._drawing.live:
                self._service.count("paused")
                return False
            else:
                self._service.settle(self)
                self._tell(None)
        except Exception as error:  # noqa: BLE001 - the client is told, and the server goes on
            self._tell(as_carl_error(error))
        return True

    def _is_wanted(self) -> bool:
        if self._service.context.stop_requested:
            raise CarlError(STOPPING, "The server is stopping.")
        return not self.is_abandoned

    def _draw(self, loaded: Loaded, is_crowded: Callable[[], bool]) -> None:
        service = self._service
        if not self._drawing:
            prompts = self._prompts(loaded)
            self.prompt_tokens = sum(map(len, prompts))
            each = [prompt for prompt in prompts for _ in range(self.asked.n)]
            sampling = self.asked.sampling(service.max_new_tokens)
            self._drawing = Drawing(each, sampling, loaded.encoder.chat)
            service.foresee(self.artifact)
        drawing = self._drawing
        least = max(LEAST_STINT, (self.prompt_tokens + self.completion_tokens) // REREAD_PER_TOKEN)
        steps = 0

        def keep_going() -> bool:
            nonlocal steps
            steps += self._spell(drawing, loaded)
            return self._is_wanted() and not (steps >= least and is_crowded())

        drawing.go_on(service.base, loaded.variant, service.limits.token_budget, keep_going)

    def _prompts(self, loaded: Loaded) -> list[Tokens]:
        asked, chat = self.asked, loaded.encoder.chat
        param = "messages" if asked.is_chat else "prompt"
        if isinstance(asked, TextAsked):
            prompts = [chat.opening(each) for each in asked.prompt]
        elif not loaded.documents:
            prompts = [self._conversation(asked, loaded)]
        elif len(asked.messages) == 1 and not asked.offered:
            prompts = [chat.opening(asked.messages[0].content)]
        else:
            message = "This model continues documents, and has no chat format."
            raise bad_request(f"{message} Send one message, and no tools.", param)
        if not all(prompts):
            raise bad_request("The prompt is empty.", param)
        if (longest := max(map(len, prompts))) >= chat.context:
            message = f"The prompt has {longest} tokens. The maximum context length is"
            raise bad_request(f"{message} {chat.context}, with the answer.", param, TOO_LONG)
        return prompts

    def _conversation(self, asked: ChatAsked, loaded: Loaded) -> Tokens:
        chat, tools = loaded.encoder.chat, asked.offered
        turns = [
            turn | {"content": chat.inert(turn["content"])} if turn["role"] == "tool" else turn
            for turn in asked.turns
        ]
        row = Row(0, turns, tools=tools)
        if turns[0]["role"] != "system":
            self.prompt = self.route.prompt_for(self.id)
            row = row.with_system_prompt(self.prompt.text if self.prompt else None)
        try:
            prompt = loaded.encoder.prompt(row)
        except BadRow as fault:
            raise bad_request(f"The model can't be given {fault}.", "messages") from fault
        if tools:
            if not is_readable(chat):
                raise bad_request("The model writes calls in a form that CARL can't read.", "tools")
            self._calling = Calling(chat, prompt, tools, one=not asked.parallel_tool_calls)
        return prompt

    def _spell(self, drawing: Drawing, loaded: Loaded) -> bool:
        """Passes on what text is new and sure. Returns whether there was a new token."""
        before, stops, calling = self.completion_tokens, self.asked.stop, self._calling
        for index, completion in enumerate(drawing.completions):
            if not (fresh := len(completion.tokens) - self._read.get(index, 0)):
                continue
            self._read[index] = len(completion.tokens)
            self.completion_tokens += fresh
            text, reason = (calling or loaded.encoder.chat).text(completion.tokens), None
            calls: list[Call] = []
            if found := [text.index(each) for each in stops if each in text]:
                text, completion.stopped = text[: min(found)], True
            if drawing.is_live(index):
                text = _sure_part(text, stops)
                text = calling.so_far(text) if calling else text
            else:
                text, calls = calling.whole(text) if calling else (text, calls)
                reason = "length" if not completion.stopped else "tool_calls" if calls else "stop"
                self.finished[index] = Choice(index, text, reason, calls)
            sent = self._sent.get(index, "")
            if text[len(sent) :] or reason:
                self._tell(Choice(index, text[len(sent) :], reason, calls))
                self._sent[index] = text
        self._service.count("tokens", self.completion_tokens - before)
        return self.completion_tokens > before


def _sure_part(text: str, stops: list[str]) -> str:
    """Less half a character, and what may turn out to begin a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
    return text[
        : next((at for at in starts if any(it.startswith(text[at:]) for it in stops)), None)
    ]
