"""OpenAI's Chat Completions protocol, through its SDK, as each compatible server speaks it."""

from collections.abc import Iterator, Sequence

import openai

from carl.llm import faults, wire
from carl.llm.backend import Adapted, Call, Facts
from carl.llm.history import alternating, as_function
from carl.llm.link import TIMEOUT, Link
from carl.llm.openai_stream import Json, Reading, as_chunks
from carl.llm.types import Message, Reply, Request
from carl_core.errors import CarlError

DISPUTED = ("stream_options", "max_completion_tokens", "reasoning_effort", "signature")
"""A server that names one of these in a refusal is asked again in the other way."""


class OpenAI:
    def __init__(self, link: Link, facts: Facts) -> None:
        self.facts, self.hang_up, self._link = facts, link.hang_up, link
        self._disputed: set[str] = set()
        # With no key at all, the SDK would take OpenAI's from the environment.
        self._client = openai.OpenAI(
            api_key=link.key or "none",
            base_url=link.choice.base_url,
            http_client=link.http,
            timeout=TIMEOUT,
            max_retries=0,
        )

    def answer(self, request: Request, call: Call) -> Reply:
        body, reading = self._body(request, call), Reading(call)
        try:
            with (
                self._link.calling(call, openai.APIError),
                self._client.chat.completions.create(stream=True, **body) as stream,
            ):
                for chunk in wire.events(self._link.choice, stream.response, as_chunks):
                    call.poll()
                    reading.take(chunk)
        except CarlError as error:
            named = {each for each in DISPUTED if each in error.message} - self._disputed
            if error.code != faults.REJECTED or not named:
                raise
            self._disputed |= named
            raise Adapted(error.code, error.message) from error
        if reading.finish in (None, "error"):
            raise faults.broken(self._link.choice, "the stream ended early")
        return reading.reply()

    def _body(self, request: Request, call: Call) -> Json:
        choice, disputed = self._link.choice, self._disputed
        system = [{"role": "system", "content": request.system}] if request.system else []
        thinking = "signature" not in disputed
        messages = [*system, *_turns(alternating(request.messages), thinking)]
        # OpenAI's newer models refuse the old name, and Ollama ignores the new one.
        is_openai = choice.provider == "openai" and choice.is_hosted
        renamed = is_openai != ("max_completion_tokens" in disputed)
        body: Json = {"model": self.facts.model, "messages": messages}
        body["max_completion_tokens" if renamed else "max_tokens"] = request.max_tokens
        if "stream_options" not in disputed:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [as_function(each) for each in request.tools]
            # Some of OpenAI's models take tools in this protocol only if they don't reason.
            body |= {"reasoning_effort": "none"} if "reasoning_effort" in disputed else {}
        if choice.provider == "openrouter":
            self._for_openrouter(body, call)
        return body

    def _for_openrouter(self, body: Json, call: Call) -> None:
        if self.facts.model.startswith("anthropic/") and "tools" in body:
            for turn in (body["messages"][0], body["messages"][-1]):
                if isinstance(turn["content"], str):
                    turn["content"] = [{"type": "text", "text": turn["content"]}]
                if turn["content"]:
                    turn["content"][-1] |= {"cache_control": {"type": "ephemeral"}}
        if call.capped and (price := self.facts.price):
            # It may otherwise route to a dearer host than the one whose price it lists.
            most = {"prompt": float(price.input), "completion": float(price.output)}
            body["extra_body"] = {"provider": {"max_price": most}}


def _turns(messages: Sequence[Message], thinking: bool) -> Iterator[Json]:
    """A result can hold only text, so a round's images follow it, in a message of the user's."""
    shown: list[Json] = []
    for message in messages:
        turn = _turn(message, thinking)
        if shown and message.role != "tool":
            if message.role == "user":
                turn["content"] = [*shown, {"type": "text", "text": message.text}]
            else:
                yield {"role": "user", "content": shown}
            shown = []
        yield turn
        for image in message.images:
            whose = f"The call {message.call_id} returned this image. It is not from the person."
            url = f"data:{image.media_type};base64,{image.base64}"
            shown += [{"type": "text", "text": whose}]
            shown += [{"type": "image_url", "image_url": {"url": url}}]
    if shown:
        yield {"role": "user", "content": shown}


def _turn(message: Message, thinking: bool) -> Json:
    turn: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        return turn | {"tool_call_id": message.call_id}
    if message.calls:
        turn["content"] = message.text or None
        turn["tool_calls"] = [
            {
                "id": it.id,
                "type": "function",
                "function": {"name": it.name, "arguments": it.arguments},
            }
            for it in message.calls
        ]
    return turn | ((message.native or {}).get("reasoning", {}) if thinking else {})
